# Answer a file of questions about a folder, encoding only what has changed:
#     make -f answer-questions.mk DOCS=notes
# questions.jsonl has a row such as {"id": 1, "question": "Who signs the log?"} on each line.
STATECACHE ?= statecache

.PHONY: encode
.DELETE_ON_ERROR:

# Exit 3 only says that some rows or files were bad, and names them; the rest are done.
answers.jsonl: questions.jsonl encode
	$(STATECACHE) query --batch $< > $@ || [ $$? -eq 3 ]

encode:
	$(STATECACHE) encode --quiet $(DOCS) || [ $$? -eq 3 ]
