"""SavedModels on the merged path: loaded in this process, or rewritten for any server."""
