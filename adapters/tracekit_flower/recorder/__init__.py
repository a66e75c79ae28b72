"""The recorder: a `client` half and a `server` half that stand alone, and the ways to attach them to an app."""
