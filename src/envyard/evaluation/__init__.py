"""One evaluation, sweep or re-scoring from start to end."""
