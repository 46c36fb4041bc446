"""The browser app. It knows the labels, settings and results. The rest of a run reaches it as a `Project`."""
