"""Model folders: a network with its front end. `folder` is the place to start."""
