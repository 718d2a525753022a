"""Plumbing that knows nothing of secure computation: files, versions, patches and scope names."""
