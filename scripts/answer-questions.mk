# Answer a file of questions about a folder, encoding only what has changed:
#     make -f answer-questions.mk DOCS=notes
# questions.jsonl has a row such as {"id": 1, "question": "Who signs the log?"} on each line.
STATECACHE ?= statecache

.PHONY: encode
.DELETE_ON_ERROR:

answers.jsonl: questions.jsonl encode
	$(STATECACHE) query --batch $< > $@

# Exit 3 only says that some files were unreadable; the rest are in the store.
encode:
	$(STATECACHE) encode --quiet $(DOCS) || [ $$? -eq 3 ]
