"""Heym's workflows."""
