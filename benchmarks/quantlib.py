"""The contracts of `benchmarks.desk` on QuantLib's Monte Carlo engines, with antithetic paths."""

from typing import Any

import numpy as np
import QuantLib as ql

from benchmarks import harness
from benchmarks.suite import desk

START, YEAR = ql.Date(4, 1, 2027), 360
Priced = tuple[Any, Any]


def _flat(rate: float) -> Any:
    return ql.YieldTermStructureHandle(ql.FlatForward(START, rate, ql.Actual360()))


def _hundred() -> Any:
    return ql.QuoteHandle(ql.SimpleQuote(100))


def _stock(rate: float, volatility: float, dividend: float = 0) -> Any:
    flat = ql.BlackConstantVol(START, ql.NullCalendar(), volatility, ql.Actual360())
    volatilities = ql.BlackVolTermStructureHandle(flat)
    return ql.BlackScholesMertonProcess(_hundred(), _flat(dividend), _flat(rate), volatilities)


def _stocks(stocks: list[Any], correlation: float) -> Any:
    matrix = np.where(np.eye(len(stocks)), 1.0, correlation)
    return ql.StochasticProcessArray(stocks, matrix.tolist())


def _call() -> Any:
    return ql.PlainVanillaPayoff(ql.Option.Call, 100)


def _after(years: float) -> Any:
    return ql.EuropeanExercise(START + round(YEAR * years))


def basket(**run: Any) -> Priced:
    stocks = [_stock(desk.BASKET_RATE, item) for item in desk.BASKET_VOLATILITIES]
    contract = ql.BasketOption(ql.AverageBasketPayoff(_call(), len(stocks)), _after(1))
    process = _stocks(stocks, desk.BASKET_CORRELATION)
    return contract, ql.MCEuropeanBasketEngine(process, timeSteps=1, **run)


def heston(**run: Any) -> Priced:
    m = desk.WILD_HESTON
    curves = _flat(m.rate), _flat(0)
    process = ql.HestonProcess(*curves, _hundred(), m.mean, m.speed, m.mean, m.xi, m.rho)
    engine = ql.MCEuropeanHestonEngine(process, timeSteps=16, **run)
    return ql.VanillaOption(_call(), _after(m.years)), engine


def asian(**run: Any) -> Priced:
    count, _, volatility, rate, years = desk.MONTHLY_ASIAN
    fixings = [_after(years * (k + 1) / count).lastDate() for k in range(count)]
    average = ql.Average.Arithmetic, 0.0, 0, fixings
    engine = ql.MCDiscreteArithmeticAPEngine(_stock(rate, volatility), controlVariate=True, **run)
    return ql.DiscreteAveragingAsianOption(*average, _call(), _after(years)), engine


def barrier(**run: Any) -> Priced:
    contract = ql.BarrierOption(ql.Barrier.DownOut, 90, 0, _call(), _after(0.5))
    return contract, ql.MCBarrierEngine(_stock(0.05, 0.25), timeSteps=1, **run)


def max_call(**run: Any) -> Priced:
    rights = ql.AmericanExercise(START, START + 3 * YEAR)
    fit = {"timeSteps": 9, "nCalibrationSamples": 20_000, "polynomOrder": 3}
    engine = ql.MCAmericanBasketEngine(_stocks([_stock(0.05, 0.2, 0.1)] * 5, 0), **fit, **run)
    return ql.BasketOption(ql.MaxBasketPayoff(_call()), rights), engine


# Each with the number of antithetic pairs on which it is timed.
CASES = {
    "basket": (basket, 400_000),
    "heston": (heston, 400_000),
    "asian": (asian, 100_000),
    "barrier": (barrier, 1_000_000),
    "max_call": (max_call, 100_000),
}


def measure(name: str, seed: int) -> tuple[float, float]:
    """Return the price, and the time scaled to a half-width of 0.1%."""
    ql.Settings.instance().evaluationDate = START
    case, pairs = CASES[name]
    run = {"traits": "pr", "antitheticVariate": True, "requiredSamples": pairs, "seed": seed + 1}
    contract, engine = case(**run)
    contract.setPricingEngine(engine)
    price, seconds = harness.timed(contract.NPV)
    return price, seconds * (1960 * contract.errorEstimate() / price) ** 2
