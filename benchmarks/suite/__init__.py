"""Equations with independent reference values, for calibrating error bounds."""
