"""A run's folder: settings, records, what is out of date, versions and the phase. No torch."""
