-- Rows of `questions` and `answers` are never deleted, and their text never changes.

CREATE TABLE IF NOT EXISTS questions (
    id INTEGER PRIMARY KEY,
    origin TEXT NOT NULL,       -- fingerprint of the model and settings, or the file, that it came from
    position INTEGER NOT NULL,  -- its place in that origin's sequence
    purpose TEXT NOT NULL CHECK (purpose IN ('train', 'compare', 'known')),
    prompt TEXT NOT NULL,
    candidates TEXT NOT NULL,   -- JSON list of texts
    marked TEXT NOT NULL,       -- JSON list of indices: the tuned model's candidates, or the known answer
    wanted INTEGER NOT NULL,    -- how many people should answer it
    verdicts INTEGER NOT NULL DEFAULT 0,  -- how many have, kept by the trigger below
    text_key TEXT,              -- of the prompt's own text, before it was trimmed and framed
    cut TEXT NOT NULL DEFAULT '[]',  -- JSON list of indices: the candidates that hit the token limit
    UNIQUE (origin, position)
);
CREATE INDEX IF NOT EXISTS open_questions ON questions (origin, id) WHERE verdicts < wanted;

-- A row is made when a question is handed out, and gets its outcome when it is answered.
CREATE TABLE IF NOT EXISTS answers (
    id INTEGER PRIMARY KEY,
    question INTEGER NOT NULL REFERENCES questions,
    pool TEXT NOT NULL,         -- picks that are used together share a pool
    labeler TEXT NOT NULL,
    labeler_kind TEXT NOT NULL CHECK (labeler_kind IN ('human', 'classifier', 'function', 'imported')),
    ticket TEXT UNIQUE,         -- names this showing of this question to this person
    shown_order TEXT,           -- JSON list: the candidate on each card
    shown_at REAL,
    outcome TEXT CHECK (outcome IN ('pick', 'skip', 'all_bad', 'flag')),
    best INTEGER CHECK ((best IS NOT NULL) = (outcome IS 'pick')),  -- a candidate's index, not a card's
    note TEXT,                  -- why it was flagged, or the file that it was imported from
    answered_at REAL,
    seconds REAL,
    undone_at REAL,
    instruction TEXT COLLATE NOCASE,  -- what the person was asked to do
    written TEXT,               -- the person's own reply: a pick of one more candidate, after the question's
    draft TEXT                  -- on a showing that an undo brought back: the reply that was undone, or ''
);
CREATE UNIQUE INDEX IF NOT EXISTS one_answer_each ON answers (question, labeler, pool) WHERE undone_at IS NULL;
CREATE INDEX IF NOT EXISTS by_labeler ON answers (labeler, pool, answered_at) WHERE undone_at IS NULL;
CREATE INDEX IF NOT EXISTS by_time ON answers (pool, answered_at);
CREATE INDEX IF NOT EXISTS picks ON answers (pool, labeler, question, outcome, undone_at, instruction)
    WHERE outcome = 'pick' AND undone_at IS NULL;
CREATE INDEX IF NOT EXISTS rejections ON answers (pool, labeler, question, outcome, undone_at, instruction)
    WHERE outcome = 'all_bad' AND undone_at IS NULL;
CREATE INDEX IF NOT EXISTS flags ON answers (question) WHERE outcome = 'flag' AND undone_at IS NULL;

CREATE TRIGGER IF NOT EXISTS count_verdicts AFTER UPDATE OF outcome, undone_at ON answers BEGIN
    UPDATE questions SET verdicts = (
        SELECT count(*) FROM answers
        WHERE question = NEW.question AND undone_at IS NULL AND labeler_kind = 'human'
            AND outcome IN ('pick', 'all_bad')
    ) WHERE id = NEW.question;
END;

CREATE TABLE IF NOT EXISTS excluded (labeler TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE VIEW IF NOT EXISTS flagged AS SELECT question FROM answers WHERE outcome = 'flag' AND undone_at IS NULL;

CREATE VIEW IF NOT EXISTS usable AS
    SELECT * FROM answers
    WHERE outcome = 'pick' AND undone_at IS NULL AND labeler NOT IN excluded AND question NOT IN flagged;

CREATE VIEW IF NOT EXISTS usable_rejections AS
    SELECT * FROM answers
    WHERE outcome = 'all_bad' AND undone_at IS NULL AND labeler NOT IN excluded AND question NOT IN flagged;
