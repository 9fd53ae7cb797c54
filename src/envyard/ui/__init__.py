"""What a person sees. Users' and models' text is always shown as text."""
