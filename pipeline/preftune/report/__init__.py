"""Results in words, figures and pages, and the statistics behind them. No torch."""
