"""A population with ten traits adapts, and competition then splits it along the first."""

import tensorflow as tf
import tensorflow_probability as tfp

import highdim_tf as hd

similarity = hd.Interaction(lambda x, y: tf.exp(-2 * (x[..., 0] - y[..., 0]) ** 2))
problem = hd.DensityProblem(
    tfp.distributions.Normal([-0.2] + [0.0] * 9, 0.2),
    sigma=0.025,
    growth=lambda x, crowding: 1 - tf.reduce_sum(x**2, -1) / 2 - crowding,
    interactions={"crowding": similarity},
    tspan=(0, 40),
)
solution = hd.solve(problem, rtol=5e-2, seed=0)

for t in (0, 10, 20, 40):
    mean, deviation = solution.mean(t).value[0], solution.covariance(t).value[0, 0] ** 0.5
    print(f"t = {t:<4} first trait: mean {mean:5.2f}, standard deviation {deviation:.2f}")
mass = solution.mass()
print(f"mass = {mass.value:.3f} +/- {mass.error:.3f}")
solution.summary()
