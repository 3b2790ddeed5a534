"""Random components, and the checks that every component must pass. See docs/testing.md."""

from nnet.testing.driver import Failure, check_component

__all__ = ["Failure", "check_component"]
