"""From a question or a chat to the tokens that the model sees."""
