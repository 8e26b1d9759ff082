"""Seeded random equations whose answers come from finite differences."""
