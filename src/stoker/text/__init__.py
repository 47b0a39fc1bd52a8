"""Between text and tokens: tokenizer, chat template, detokenizer and stop strings."""
