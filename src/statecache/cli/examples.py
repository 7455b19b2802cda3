"""The examples in the help. The tests run them."""

FIRST_STEPS = ["encode ~/notes", 'query "Who founded the station?"']

EXAMPLES = {
    "encode": [
        "encode notes manuals/boiler.md",
        "encode notes --include '*.md' --exclude 'drafts/'",
        "encode --max-time 4h --wait 10m -q",
    ],
    "query": [
        'query "When is the boiler serviced?"',
        "query \"When is it serviced?\" -q --path 'boiler*'",
        "query --batch questions.jsonl -o answers.jsonl",
    ],
    "search": ['search "boiler service" -k 3'],
    "choose": ['choose "What floats?" -c cork -c iron --model runs/set-llm'],
    "status": ["status --json"],
    "ls": ["ls '*.md'"],
    "show": ["show boiler.md"],
    "rm": ["rm notes/history.md"],
    "check": ["check --deep -q"],
    "repair": ["repair --max-time 1h"],
    "gc": ["gc --wait 10m"],
    "snapshot": ["snapshot outgoing --with-models"],
    "demo": ["demo --embedder none"],
    "doctor": ["doctor --backend native"],
    "serve": ["serve --port 8750 --keep-states 2G"],
    "mcp": ["mcp --store notes.statecache"],
    "calibrate": ["calibrate -o runs/mine/calibration.safetensors"],
    "train": ["train configs/train/adapt.toml -o runs/mine"],
    "eval": ["eval own --data answered.jsonl --compose picaso-r,concat -k 1,5"],
    "bench": ["bench --shape mamba2-130m"],
}
