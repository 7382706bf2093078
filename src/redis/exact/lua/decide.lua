-- Loads the state of each key and applies operations to it.
--
-- ARGV[1] is a time that replaces the server's clock, or empty. ARGV[2] is the packed calls. The remaining arguments
-- are policy signatures. ../script.rs encodes them.
--
-- A state has one record for each policy in use. An operation is decided by its own policy's record, and the tokens
-- that it debits become pending in the other records. Instances with different policies therefore each count all
-- traffic.

local FORMAT_VERSION = 1
-- The opcodes. Any other opcode is a reset. `RESERVE` is a debit from a bucket that also starts its peak history.
local RESERVE, DEBIT, PEEK, CHARGE, REFUND, PAUSE = 0, 1, 2, 3, 4, 5
-- The statuses of a reply.
local GRANTED, EXHAUSTED, PAUSED, TOO_LARGE, INVALID_STATE = 0, 1, 2, 3, 4

local clock = tonumber(ARGV[1])
local uses_server_clock = not clock
if uses_server_clock then
  local time = redis.call('TIME')
  clock = time[1] * 1000000 + time[2]
end

-- The parsed policies, both by their index in ARGV and by their signature. `count` is a bucket's tokens per period, or
-- a segmented window's number of segments.
local policies = {}
for index = 3, #ARGV do
  local kind, limit, period, count = string.match(ARGV[index], '(.)/(%d+)/(%d+)/(%d+)')
  local policy =
    { signature = ARGV[index], meter = meters[kind], limit = limit + 0, period = period + 0, count = count + 0 }
  if kind == 'c' then
    policy.signature = string.match(ARGV[index], '%S+')
    policy.window_ends = {}
    for time in string.gmatch(ARGV[index], ' (%d+)') do policy.window_ends[#policy.window_ends + 1] = time + 0 end
  end
  -- The maximum time from an empty balance to a full one.
  if kind ~= 'b' then
    policy.refill_duration = 2 * policy.period
  elseif policy.count > 0 then
    policy.refill_duration = ceil(policy.limit * policy.period / policy.count)
  else
    policy.refill_duration = NEVER
  end
  add_fixed_layout(policy, kind)
  policies[index] = policy
  policies[policy.signature] = policy
end

-- Local aliases. Redis resolves a global through a metatable, and table look-ups dominate the cost per key.
local KEYS, redis_call, decode_msgpack, encode_msgpack = KEYS, redis.call, cmsgpack.unpack, cmsgpack.pack
local pcall, type = pcall, type

-- By index in KEYS: the encoded values, the decoded states, and whether run.lua must write a state back.
local stored_values = redis_call('MGET', unpack(KEYS))
local states = {}
local is_modified = {}

-- Decodes a key's state and advances it to the current time. Returns false if the value is not in this format.
local function decode_state(key_index)
  local value = stored_values[key_index]
  if not value then return { FORMAT_VERSION, clock, 0, 0 } end
  local is_valid, state = pcall(decode_msgpack, value)
  if not is_valid or type(state) ~= 'table' or state[STATE_FORMAT] ~= FORMAT_VERSION then return false end
  -- If the clock has stepped back, increase the skew so that the key's time continues from its last value.
  local now = clock + state[STATE_SKEW]
  if now < state[STATE_TIME] then
    now = state[STATE_TIME]
    state[STATE_SKEW] = now - clock
  else
    state[STATE_TIME] = now
  end
  -- Keep a full record for an hour after it is stale. A recreated record would inherit the others' usage again.
  for index = #state, FIRST_RECORD, -1 do
    local record = state[index]
    if record[FULL_AT] <= now and record[STALE_AT] + 3600e6 <= now then table.remove(state, index) end
  end
  return state
end

-- Returns the record of `policy` with its pending tokens applied. A new record inherits the highest usage among the
-- other records.
local function get_or_create_record(state, policy)
  local now = state[STATE_TIME]
  local record
  local inherited_tokens = 0
  for index = FIRST_RECORD, #state do
    local candidate = state[index]
    if candidate[SIGNATURE] == policy.signature then
      record = candidate
    elseif candidate[FULL_AT] > now then
      inherited_tokens = max(inherited_tokens, candidate[USED_TOKENS] + candidate[PENDING_TOKENS])
    end
  end
  if not record then
    record = { policy.signature, 0, 0, 0, inherited_tokens, 0, 0, 0, 0 }
    policy.meter.initialize(policy, record, now)
    state[#state + 1] = record
  end
  if record[PENDING_TOKENS] > 0 then
    -- Pending tokens can empty the balance, but never cause debt.
    local tokens = max(min(record[PENDING_TOKENS], policy.meter.get_balance(policy, record, now)), 0)
    policy.meter.debit(policy, record, tokens, now)
    record[PENDING_TOKENS] = 0
  end
  return record
end

-- Debits `tokens` from `record`, and adds them to the pending tokens of the state's other records.
local function debit_state(state, policy, record, tokens, opcode)
  policy.meter.debit(policy, record, tokens, state[STATE_TIME])
  if opcode == RESERVE then start_history(record) end
  if not state[SECOND_RECORD] then return end
  for index = FIRST_RECORD, #state do
    local other = state[index]
    if other ~= record then
      other[FULL_AT] = max(other[FULL_AT], other[STALE_AT])
      other[PENDING_TOKENS] = min(other[PENDING_TOKENS] + tokens, 2 ^ 50)
    end
  end
end

-- Returns the status that a debit of `tokens` would have, and the time until it would be granted.
local function find_denial(state, policy, record, tokens)
  if tokens > policy.limit then return TOO_LARGE, NEVER end
  local now = state[STATE_TIME]
  local paused_until = state[STATE_PAUSED_UNTIL]
  local available_at = max(policy.meter.available_at(policy, record, tokens, now), paused_until)
  if available_at <= now then return GRANTED, available_at - now end
  return paused_until > now and PAUSED or EXHAUSTED, available_at - now
end

-- Converts a duration to a TTL in milliseconds. Returns nil if it is infinite or the clock is overridden.
local function compute_ttl(micros)
  if micros >= 2 ^ 51 or not uses_server_clock then return nil end
  return (format_integer(ceil(micros / 1000) + 1))
end

-- Recomputes the common fields of `record` after a change, and sets the TTL of a sliding log's sorted set.
local function update_record(policy, record, now, balance)
  local full_at = policy.meter.available_at(policy, record, policy.limit, now)
  record[FULL_AT] = full_at
  record[STALE_AT] = now + policy.refill_duration
  record[USED_TOKENS] = policy.limit - balance
  if policy.log_key then
    local ttl = compute_ttl(full_at - now)
    if ttl then redis_call('PEXPIRE', policy.log_key, ttl) else redis_call('PERSIST', policy.log_key) end
  end
end

local function write_value(key_index, value, ttl_micros)
  local ttl = compute_ttl(ttl_micros)
  if ttl then redis_call('SET', KEYS[key_index], value, 'PX', ttl) else redis_call('SET', KEYS[key_index], value) end
end

-- A reply is seven little-endian doubles: the status, the number of granted calls, the tokens of each, the wait or -1
-- for never, the 1-based index of the denying operation, the key's time, and the available tokens.
local function encode_reply(status, granted_count, granted_tokens, wait, denying_index, state, balance)
  local now = state[STATE_TIME]
  local available_tokens = state[STATE_PAUSED_UNTIL] <= now and balance > 0 and balance or 0
  if wait >= 2 ^ 51 then wait = -1 end
  return pack_struct('<ddddddd', status, granted_count, granted_tokens, wait, denying_index, now, available_tokens)
end

local INVALID_STATE_REPLY = encode_reply(INVALID_STATE, 0, 0, 0, 1, { FORMAT_VERSION, 0, 0, 0 }, 0)

-- Returns the state, the policy and the record for one operation, and points `policy.log_key` at this key's sorted
-- set. The state is false if it cannot be decoded.
local function load_record(key_index, log_index, policy_index)
  local state = states[key_index] or decode_state(key_index)
  local policy = policies[policy_index]
  states[key_index] = state
  policy.log_key = KEYS[log_index]
  return state, policy, state and get_or_create_record(state, policy)
end

-- Applies `repeat_count` equal operations to one key. `amount` is in tokens, or in microseconds for a pause. `operand`
-- is a debit's maximum amount, or the time of the debit that a refund reverses.
--
-- A granted debit also reports whether the next one would be denied, so that the client can cache that denial.
local function decide_single(repeat_count, opcode, key_index, log_index, policy_index, amount, operand)
  local state, policy, record = load_record(key_index, log_index, policy_index)
  if not state then return INVALID_STATE_REPLY end
  local now = state[STATE_TIME]
  local get_balance = policy.meter.get_balance
  local balance = get_balance(policy, record, now)
  local granted_count = 0
  local granted_tokens = amount
  local status, wait = GRANTED, 0
  if opcode <= DEBIT and amount > 0 then
    local available_tokens = state[STATE_PAUSED_UNTIL] <= now and balance or 0
    if available_tokens >= amount then
      granted_count = available_tokens >= repeat_count * amount and repeat_count or floor(available_tokens / amount)
      granted_tokens = operand < available_tokens and operand or available_tokens
      debit_state(state, policy, record, granted_count * granted_tokens, opcode)
      balance = balance - granted_count * granted_tokens
    end
    if available_tokens - granted_count * granted_tokens < amount then
      status, wait = find_denial(state, policy, record, amount)
    end
  elseif opcode <= PEEK then
    -- A peek, or a debit of zero tokens, which checks for a debt or a pause.
    status, wait = find_denial(state, policy, record, amount)
    if opcode <= DEBIT and status == GRANTED then granted_count = 1 end
  else
    if opcode == CHARGE then
      debit_state(state, policy, record, amount, opcode)
      status = EXHAUSTED
      wait = policy.meter.available_at(policy, record, 0, now) - now
    elseif opcode == REFUND then
      policy.meter.refund(policy, record, amount, operand, now)
    elseif opcode == PAUSE then
      state[STATE_PAUSED_UNTIL] = max(state[STATE_PAUSED_UNTIL], now + amount)
    else
      for index = #state, FIRST_RECORD, -1 do state[index] = nil end
      record = get_or_create_record(state, policy)
      if policy.log_key then redis_call('DEL', policy.log_key) end
    end
    balance = get_balance(policy, record, now)
  end
  -- A denial or a peek is written back only if loading may have changed the state: by trimming a log, by applying
  -- pending tokens, or by adjusting the skew.
  if granted_count > 0 or opcode > PEEK or log_index > 0 or state[SECOND_RECORD] or state[STATE_SKEW] > 0 then
    is_modified[key_index] = true
    update_record(policy, record, now, balance)
  end
  return encode_reply(status, granted_count, granted_tokens, wait, 1, state, balance)
end

-- Returns the status, the wait and the index of the debit with the longest wait.
local function find_longest_denial(debits)
  local longest_status, longest_wait, denying_index = GRANTED, 0, 1
  for index, debit in ipairs(debits) do
    local state, policy, record = load_record(debit.key_index, debit.log_index, debit.policy_index)
    if not state then return INVALID_STATE, 0, 1 end
    local status, wait = find_denial(state, policy, record, debit.tokens)
    if wait > longest_wait then
      longest_status = status
      longest_wait = wait
      denying_index = index
    end
  end
  return longest_status, longest_wait, denying_index
end

-- Applies all `debits` or none.
local function decide_group(debits)
  local status, wait, denying_index = find_longest_denial(debits)
  if status == INVALID_STATE then return INVALID_STATE_REPLY end
  local is_granted = status == GRANTED
  for _, debit in ipairs(debits) do
    local state, policy, record = load_record(debit.key_index, debit.log_index, debit.policy_index)
    local now = state[STATE_TIME]
    if is_granted then debit_state(state, policy, record, debit.tokens, debit.opcode) end
    is_modified[debit.key_index] = true
    update_record(policy, record, now, policy.meter.get_balance(policy, record, now))
  end
  if is_granted then status, wait, denying_index = find_longest_denial(debits) end
  return encode_reply(status, is_granted and 1 or 0, 0, wait, denying_index, states[debits[1].key_index], 0)
end

