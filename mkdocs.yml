site_name: highdim_tf
theme: readthedocs
hooks:
  - docs/notebooks.py
exclude_docs: |
  notebooks.py
  __pycache__/
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-mml-chtml.js
nav:
  - Getting started: index.md
  - Writing an equation: equations.md
  - Populations and densities: densities.md
  - Control and systems: control.md
  - Mean fields and games: games.md
  - Boundaries, events and steady states: boundaries.md
  - Accuracy: accuracy.md
  - Gradients and sensitivities: sensitivities.md
  - Examples:
      - Branching in ten traits: examples/branching.md
      - A nonlinear filter: examples/filtering.md
      - An option with default risk: examples/default_risk.md
      - Optimal control: examples/optimal_control.md
      - Trait evolution: examples/trait_evolution.md
      - A portfolio: examples/portfolio.md
      - Predator and prey: examples/predator_prey.md
      - A crowd that avoids congestion: examples/crowd.md
      - Fit a model to prices: examples/calibration.md
      - Fit a neural volatility: examples/neural_volatility.md
  - Choosing a solver: solvers.md
  - Devices and checkpoints: devices.md
  - Saving and serving: saving.md
  - Performance: performance.md
  - How it works: method.md
  - Which method runs when: selection.md
  - Variance reduction: variance.md
  - API reference: api.md
  - A map of the code: code.md
  - Coming from HighDimPDE.jl: highdimpde.md
