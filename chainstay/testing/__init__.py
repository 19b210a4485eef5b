"""Runs flows in users' own tests."""

from chainstay.testing.tester import FlowTester

__all__ = ["FlowTester"]
