-- AUTOINCREMENT throughout: an id that an index file or a reader holds never means another row.
-- Paths are BLOBs, as a file's name need not be valid text.

CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);

CREATE TABLE sources (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    path BLOB NOT NULL UNIQUE,  -- absolute, or relative to the store for text that was piped in
    root BLOB NOT NULL,
    rules TEXT NOT NULL,  -- JSON: its own patterns and text field
    text_field TEXT  -- that its files were read with
);

-- Files and folders that `rm` has taken out of a source.
CREATE TABLE forgotten (
    source_id INTEGER NOT NULL REFERENCES sources ON DELETE CASCADE,
    path BLOB NOT NULL,
    PRIMARY KEY (source_id, path)
);

CREATE TABLE folders (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    source_id INTEGER NOT NULL REFERENCES sources ON DELETE CASCADE,
    path BLOB NOT NULL,
    fingerprint TEXT,  -- of its listing; while that matches, none of its files is looked up
    documents INTEGER NOT NULL DEFAULT 0,
    ignored INTEGER NOT NULL DEFAULT 0,
    problem TEXT,
    UNIQUE (source_id, path)
);

CREATE TABLE files (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    source_id INTEGER NOT NULL REFERENCES sources ON DELETE CASCADE,
    folder_id INTEGER NOT NULL REFERENCES folders ON DELETE CASCADE,
    path BLOB NOT NULL,
    modified REAL NOT NULL DEFAULT 0,  -- its mtime when it was last read
    signature TEXT,  -- with digest, NULL until the file has been read to its end
    digest TEXT,
    problem TEXT,
    reading INTEGER NOT NULL DEFAULT 0,  -- counts the times it was read
    UNIQUE (source_id, path)
);
CREATE INDEX files_by_folder ON files (folder_id);

CREATE TABLE documents (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    file_id INTEGER NOT NULL REFERENCES files ON DELETE CASCADE,
    key TEXT NOT NULL,
    reading INTEGER NOT NULL,  -- the last of its file's readings that met it
    digest TEXT NOT NULL,
    line INTEGER,  -- NULL where the file has no lines to speak of
    metadata TEXT
);
CREATE INDEX documents_by_key ON documents (file_id, key, reading);

-- A distinct text, wherever it occurs. Words, vectors and the state belong to it.
CREATE TABLE texts (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    digest TEXT NOT NULL UNIQUE,
    tokens INTEGER NOT NULL,
    state_key TEXT NOT NULL,
    text TEXT NOT NULL
);
CREATE INDEX texts_by_state ON texts (state_key, tokens);

-- A place where a text occurs.
CREATE TABLE chunks (
    name TEXT NOT NULL,  -- the id that users see
    document_id INTEGER NOT NULL REFERENCES documents ON DELETE CASCADE,
    text_id INTEGER NOT NULL REFERENCES texts,
    line_offset INTEGER NOT NULL,
    page INTEGER
);
CREATE INDEX chunks_by_name ON chunks (name);
CREATE INDEX chunks_by_document ON chunks (document_id);
CREATE INDEX chunks_by_text ON chunks (text_id);

CREATE VIRTUAL TABLE words USING fts5 (terms, content = '', tokenize = 'porter unicode61');

CREATE TABLE vectors (
    text_id INTEGER PRIMARY KEY REFERENCES texts ON DELETE CASCADE,
    windows BLOB NOT NULL,  -- float32, a unit vector for each of the embedder's windows
    checksum TEXT NOT NULL
);

-- A FAISS file for the texts whose id / 8192 is `segment`. Any change among their vectors drops
-- the row in the same commit, so a listed file is never out of date.
CREATE TABLE indexes (
    segment INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    checksum TEXT NOT NULL
);
CREATE TRIGGER vector_added AFTER INSERT ON vectors BEGIN
    DELETE FROM indexes WHERE segment = new.text_id / 8192;
END;
CREATE TRIGGER vector_removed AFTER DELETE ON vectors BEGIN
    DELETE FROM indexes WHERE segment = old.text_id / 8192;
END;

-- At most one row: what the codec `auto` has come to. All shards go when it does.
CREATE TABLE calibration (
    origin TEXT NOT NULL,  -- corpus, model or int8
    state_bytes INTEGER NOT NULL,
    digest TEXT,
    data BLOB  -- in the safetensors format
);

CREATE TABLE shards (
    name TEXT PRIMARY KEY,
    bytes INTEGER NOT NULL,
    checksum TEXT NOT NULL,
    state_bytes INTEGER NOT NULL  -- of the states written to it, live or dead
);

CREATE TABLE states (
    key TEXT PRIMARY KEY,
    shard TEXT NOT NULL REFERENCES shards ON DELETE CASCADE,
    bytes INTEGER NOT NULL,
    checksum TEXT NOT NULL,
    layout TEXT NOT NULL  -- JSON: the dtype, shape and offset of each of its arrays
);
CREATE INDEX states_by_shard ON states (shard);

-- What a learned weighting reads of a chunk: its last residual, in float32.
CREATE TABLE summaries (
    key TEXT PRIMARY KEY REFERENCES states ON DELETE CASCADE,
    residual BLOB NOT NULL,
    checksum TEXT NOT NULL
);

-- The keys of states that the size limit leaves out.
CREATE TABLE capped (key TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE VIEW pending_texts AS SELECT id, state_key, tokens FROM texts
WHERE state_key NOT IN (SELECT key FROM states) AND state_key NOT IN (SELECT key FROM capped);

-- The store's own copies: of a model, an embedder, or what was piped in.
CREATE TABLE copies (path TEXT PRIMARY KEY, bytes INTEGER NOT NULL, checksum TEXT NOT NULL);

CREATE VIEW listed_files AS
SELECT 'shards/' || name AS path, bytes, checksum FROM shards
UNION ALL SELECT name, bytes, checksum FROM indexes
UNION ALL SELECT path, bytes, checksum FROM copies;
