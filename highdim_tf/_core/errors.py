"""The exceptions and warnings of a solve."""


class DivergenceError(ArithmeticError):
    """The computation diverged, so there is no result."""


class DomainError(ValueError):
    """Paths reached points outside the domain of one of the problem's functions."""


class ConvergenceWarning(RuntimeWarning):
    """The result did not reach its tolerance. Its error bound is still valid."""


class CoverageWarning(RuntimeWarning):
    """A solution was evaluated outside the region on which its networks were trained."""
