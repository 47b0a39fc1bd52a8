"""Between text and tokens: tokenizer, chat template, detokenizer, stop strings and answers."""
