"""Putting documents into the levels by practice questions, and answering with the documents gone."""
