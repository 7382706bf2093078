-- The array indices of a stored value. docs/redis-format.md specifies the format.
--
-- This file is not sent to Redis. ../script.rs replaces each name with its value in the other files, so every
-- definition must be a line of the form `local NAME = VALUE`.

-- A key's state. The skew is the total by which the server's clock has stepped back.
local STATE_FORMAT = 1
local STATE_TIME = 2
local STATE_SKEW = 3
local STATE_PAUSED_UNTIL = 4
local FIRST_RECORD = 5
local SECOND_RECORD = 6

-- A record, of which a state has one for each policy in use. `FULL_AT` is when its balance is full again, and
-- `STALE_AT` when it would be full even if it had been empty at its last update. `PENDING_TOKENS` were debited under
-- other policies and are not yet applied to this record.
local SIGNATURE = 1
local FULL_AT = 2
local STALE_AT = 3
local USED_TOKENS = 4
local PENDING_TOKENS = 5

-- The remaining fields of a bucket's record. The balance is `BUCKET_TOKENS + BUCKET_FRACTION / period`.
local BUCKET_UPDATED_AT = 6
local BUCKET_TOKENS = 7
local BUCKET_FRACTION = 8
local BUCKET_DEBITED_AT = 9
local BUCKET_HISTORY = 10

-- A bucket's peak history, which is optional. It covers every debit from its start to `HISTORY_DEBITED_AT`.
local HISTORY_STARTED_AT = 1
local HISTORY_DEBITED_AT = 2
local FIRST_PEAK = 3

-- The first remaining field of every window's record. During a debt, the counts describe the window at this time.
local DEBT_REPAID_AT = 6

-- A fixed, calendar or sliding window.
local WINDOW_END = 7
local CURRENT_COUNT = 8
local PREVIOUS_COUNT = 9

-- A segmented window. Fields 8 and 9 are unused. Each used segment has two fields: its start time and its count.
local SEGMENT_SUM = 7
local FIRST_SEGMENT = 10

-- A sliding log. The totals are cumulative. `LOG_FIRST_AT` is optional, and no later than the first entry.
local LOG_ADDED_TOTAL = 7
local LOG_EXPIRED_TOTAL = 8
local LOG_LAST_AT = 9
local LOG_FIRST_AT = 10
