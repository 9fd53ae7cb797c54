"""The code grader and workspaces, beside human-eval, evalplus and podman."""
