"""What a recipe costs and gains on a Hugging Face language model. Needs the "try" extra."""
