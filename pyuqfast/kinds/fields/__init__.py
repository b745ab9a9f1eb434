"""A JSON reply or a call of tools. Each field is voted on and scored as a short answer is."""
