"""Teaching a model from inputs and answers, and getting answers from what it was taught."""
