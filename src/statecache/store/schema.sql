-- AUTOINCREMENT throughout: an id that an index file or a reader holds never means another row.
-- Paths are BLOBs, as a file's name need not be valid text.

-- makeup: the model, the embedder, the settings that the store fixes, and the precision
-- max_state_bytes, standing_rules: the size limit, and the rules for all sources
-- dimensions, has_prefix, calibrated_on, token_bytes: what the vectors and states were made with
-- changed_ns, last_run, snapshot_of: the last change, the last finished `encode`, and a snapshot's
--     origin
-- has_old_keys, has_old_chunks, has_old_states, must_scrub: what a rebuild, a migration or a
--     removal has left to do
-- settled_ns, settled_chunks, verified: what lets an idle run skip its work
CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);

CREATE TABLE sources (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    path BLOB NOT NULL UNIQUE,  -- absolute, or relative to the store for text that was piped in
    root BLOB NOT NULL,
    rules TEXT NOT NULL  -- JSON: its own patterns, text field and encoding
);

-- Files and folders that `rm` has taken out of a source.
CREATE TABLE forgotten (
    source_id INTEGER NOT NULL REFERENCES sources ON DELETE CASCADE,
    path BLOB NOT NULL,
    PRIMARY KEY (source_id, path)
);

-- Files that `encode` was given by their own paths, and which are read even if they hold a secret.
CREATE TABLE named (path BLOB PRIMARY KEY);

CREATE TABLE folders (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    source_id INTEGER NOT NULL REFERENCES sources ON DELETE CASCADE,
    path BLOB NOT NULL,
    fingerprint TEXT,  -- of its listing; while that matches, none of its files is looked up
    documents INTEGER NOT NULL DEFAULT 0,
    problem TEXT,
    left_out TEXT,  -- JSON: how many of its files, by reason or by suffix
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
    read_as TEXT,  -- the readers' version, the text field and the encoding; NULL from format 1
    has_secret INTEGER NOT NULL DEFAULT 0,  -- for which a document of it was left out
    bookmark TEXT,  -- JSON: where the time ran out in it
    UNIQUE (source_id, path)
);
CREATE INDEX files_by_folder ON files (folder_id);

CREATE TABLE documents (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    file_id INTEGER NOT NULL REFERENCES files ON DELETE CASCADE,
    key TEXT NOT NULL,
    reading INTEGER NOT NULL,  -- the last of its file's readings that met it
    digest TEXT NOT NULL,  -- empty while it lacks chunks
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
    text TEXT NOT NULL,  -- as the models read it, led by its heading
    labels TEXT NOT NULL DEFAULT ''  -- the names of its files, which `words` has beside it
);
CREATE INDEX texts_by_state ON texts (state_key, tokens);

-- A place where a text occurs.
CREATE TABLE chunks (
    name TEXT NOT NULL,  -- the id that users see
    document_id INTEGER NOT NULL REFERENCES documents ON DELETE CASCADE,
    file_id INTEGER NOT NULL,  -- its document's, repeated so that a filter by path reads one index
    text_id INTEGER NOT NULL REFERENCES texts,
    line_offset INTEGER NOT NULL,
    page INTEGER,
    heading TEXT,
    lead_chars INTEGER NOT NULL DEFAULT 0  -- of its text, those that are not the document's own
);
CREATE INDEX chunks_by_name ON chunks (name);
CREATE INDEX chunks_by_document ON chunks (document_id);
CREATE INDEX chunks_by_file ON chunks (file_id, text_id);
CREATE INDEX chunks_by_text ON chunks (text_id);

CREATE VIRTUAL TABLE words USING fts5 (
    terms, content = '', tokenize = "porter unicode61 categories 'L* N* Co Mc Mn'"
);

CREATE TABLE vectors (
    text_id INTEGER PRIMARY KEY REFERENCES texts ON DELETE CASCADE,
    windows BLOB NOT NULL,  -- float32, a unit vector for each of the embedder's windows
    checksum TEXT NOT NULL
);

-- A FAISS file of the vectors in a range of ids. It never lacks one, but may hold removed ones.
CREATE TABLE indexes (
    first_id INTEGER PRIMARY KEY,
    last_id INTEGER NOT NULL,
    texts INTEGER NOT NULL,
    dead INTEGER NOT NULL,
    name TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    head_bytes INTEGER NOT NULL,  -- which are verified whenever it is mapped
    head_checksum TEXT NOT NULL,
    checksum TEXT NOT NULL
);
CREATE TRIGGER index_outdated AFTER INSERT ON vectors BEGIN
    DELETE FROM indexes WHERE new.text_id BETWEEN first_id AND last_id;
END;
CREATE TRIGGER index_thinned AFTER DELETE ON vectors BEGIN
    UPDATE indexes SET dead = dead + 1 WHERE old.text_id BETWEEN first_id AND last_id;
    DELETE FROM indexes WHERE dead = texts;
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
CREATE INDEX states_by_shard ON states (shard, bytes);
CREATE TRIGGER state_orphaned AFTER DELETE ON texts BEGIN
    DELETE FROM states WHERE key = old.state_key
    AND NOT EXISTS (SELECT 1 FROM texts WHERE state_key = old.state_key);
END;

-- What a learned weighting reads of a chunk: its last residual, in float32.
CREATE TABLE summaries (
    key TEXT PRIMARY KEY REFERENCES states ON DELETE CASCADE,
    residual BLOB NOT NULL,
    checksum TEXT NOT NULL
);

-- What each text has and lacks, in rows so narrow that planning a run need not read the others.
CREATE TABLE needs (
    text_id INTEGER PRIMARY KEY REFERENCES texts ON DELETE CASCADE,
    tie TEXT NOT NULL,  -- orders texts of one age by their content
    chunks INTEGER NOT NULL,
    has_vector INTEGER NOT NULL,
    has_state INTEGER NOT NULL,
    is_capped INTEGER NOT NULL,  -- the size limit leaves its state out
    modified REAL,  -- of its newest file; NULL from any change to its places until the next plan
    line INTEGER  -- in a file of rows, the later ones are the newer
);
CREATE INDEX needs_by_age ON needs (modified, line, tie);
CREATE INDEX needs_of_vectors ON needs (text_id) WHERE NOT has_vector;

-- What the triggers below keep true, and `check --deep` holds them to.
CREATE VIEW needs_afresh AS SELECT
    id,
    substr(digest, 1, 12),
    (SELECT count(*) FROM chunks WHERE text_id = id),
    EXISTS (SELECT 1 FROM vectors WHERE text_id = id),
    EXISTS (SELECT 1 FROM states WHERE key = state_key)
FROM texts;

CREATE TRIGGER text_added AFTER INSERT ON texts BEGIN
    INSERT INTO needs SELECT *, FALSE, NULL, NULL FROM needs_afresh WHERE id = new.id;
END;
CREATE TRIGGER chunk_added AFTER INSERT ON chunks BEGIN
    UPDATE needs SET chunks = chunks + 1, modified = NULL WHERE text_id = new.text_id;
END;
CREATE TRIGGER chunk_removed AFTER DELETE ON chunks BEGIN
    UPDATE needs SET chunks = chunks - 1, modified = NULL WHERE text_id = old.text_id;
END;
CREATE TRIGGER row_moved AFTER UPDATE OF line ON documents WHEN old.line IS NOT new.line BEGIN
    UPDATE needs SET modified = NULL
    WHERE text_id IN (SELECT text_id FROM chunks WHERE document_id = new.id);
END;
CREATE TRIGGER file_modified AFTER UPDATE OF modified ON files WHEN old.modified != new.modified BEGIN
    UPDATE needs SET modified = NULL
    WHERE text_id IN (SELECT text_id FROM chunks WHERE file_id = new.id);
END;
CREATE TRIGGER vector_added AFTER INSERT ON vectors BEGIN
    UPDATE needs SET has_vector = TRUE WHERE text_id = new.text_id;
END;
CREATE TRIGGER vector_removed AFTER DELETE ON vectors BEGIN
    UPDATE needs SET has_vector = FALSE WHERE text_id = old.text_id;
END;
CREATE TRIGGER state_added AFTER INSERT ON states BEGIN
    UPDATE needs SET has_state = TRUE
    WHERE text_id IN (SELECT id FROM texts WHERE state_key = new.key);
END;
CREATE TRIGGER state_removed AFTER DELETE ON states BEGIN
    UPDATE needs SET has_state = FALSE
    WHERE text_id IN (SELECT id FROM texts WHERE state_key = old.key);
END;

-- The store's own copies: of a model, an embedder, or what was piped in.
CREATE TABLE copies (path TEXT PRIMARY KEY, bytes INTEGER NOT NULL, checksum TEXT NOT NULL);

CREATE VIEW listed_files AS
SELECT 'shards/' || name AS path, bytes, checksum FROM shards
UNION ALL SELECT name, bytes, checksum FROM indexes
UNION ALL SELECT path, bytes, checksum FROM copies;
