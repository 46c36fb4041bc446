"""The side of the browser app that knows runs. `preftune_ui` has its pages and routes."""
