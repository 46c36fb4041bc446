"""Decides what runs, hands each stage its inputs, and stores what comes back."""
