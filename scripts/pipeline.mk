# Answer files of questions about a folder, doing only what its changes call for:
#     make -j -f pipeline.mk DOCS=notes
# Each questions/NAME.jsonl, with rows such as {"id": 1, "question": "Who signs the log?"}, gives
# answers/NAME.jsonl.
STATECACHE ?= statecache
MAX_TIME ?= 1h

ANSWERS := $(patsubst questions/%,answers/%,$(wildcard questions/*.jsonl))

.PHONY: all always

all: $(ANSWERS)

# `encode` runs every time, but touches the stamp only if the store has changed. Exit 3 names files
# that could not be read, and exit 4 leaves work for next time; the store answers after either.
encoded.stamp: always
	$(STATECACHE) encode -q $(DOCS) --stamp $@ --max-time $(MAX_TIME) --wait 10m \
		|| case $$? in 3|4) ;; *) exit 1;; esac

# Here exit 3 says that some rows were bad. Each of those has an error in its answer's place.
answers/%.jsonl: questions/%.jsonl encoded.stamp
	mkdir -p answers
	$(STATECACHE) query --batch $< -o $@ --threads 1 || [ $$? -eq 3 ]
