-- Fast paths for the most common call: a debit from a missing key or a value in the fixed layout, which leaves enough
-- tokens for an equal debit. They allocate no table and write the key immediately. They return the new balance, or nil
-- if `decide_single` must handle the call. They raise the decision rate over many keys by about half.

local scratch_record = { '', 0, 0, 0, 0, 0, 0, 0, 0, 0 }

local function try_fast_debit(key_index, log_index, policy, tokens)
  local value = stored_values[key_index]
  local record = scratch_record
  local meter = policy.meter
  if value then
    local time = decode_fixed_layout(policy, record, value)
    if not time or time > clock then return nil end
  else
    meter.initialize(policy, record, clock)
  end
  policy.log_key = KEYS[log_index]
  local balance = meter.get_balance(policy, record, clock) - tokens
  if balance < tokens then
    -- `get_balance` may have trimmed a log, which makes `value` stale, so pass the updated record to `decide_single`.
    if value then
      states[key_index] = { FORMAT_VERSION, clock, 0, 0, { policy.signature, unpack(record, 2, policy.field_count) } }
    end
    return nil
  end
  meter.debit(policy, record, tokens, clock)
  update_record(policy, record, clock, balance)
  value = encode_fixed_layout(policy, record, clock)
  stored_values[key_index] = value
  write_value(key_index, value, record[FULL_AT] - clock)
  return balance
end

-- The same for a bucket, with the meter inlined because its function calls cost more than its arithmetic. Returns nil
-- if a product is too large to be exact.
local function try_fast_bucket_debit(key_index, policy, tokens)
  local value = stored_values[key_index]
  local limit, period, count, record_prefix = policy.limit, policy.period, policy.count, policy.record_prefix
  local balance = limit
  local fraction = 0
  if value then
    if #value ~= policy.encoded_size then return nil end
    local header, time, prefix, _, updated_at
    header, time, prefix, _, updated_at, balance, fraction = unpack_struct(policy.bucket_decode_format, value)
    -- In units of 1 / period tokens.
    local accrued_units = (clock - updated_at) * count + fraction
    if header ~= STATE_HEADER or prefix ~= record_prefix then return nil end
    if time > clock or updated_at > clock or accrued_units >= 2 ^ 52 then return nil end
    fraction = accrued_units % period
    balance = balance + (accrued_units - fraction) / period
    if balance >= limit then
      balance = limit
      fraction = 0
    end
  end
  balance = balance - tokens
  -- Adding `count - 1` makes the division below round up.
  local missing_units = (limit - balance) * period - fraction + count - 1
  if balance < tokens or missing_units >= 2 ^ 51 then return nil end
  local time_until_full = (missing_units - missing_units % count) / count
  value = pack_struct(policy.encode_format, STATE_HEADER, clock, record_prefix,
    clock + time_until_full, INT64_TAG, clock + policy.refill_duration, INT64_TAG, limit - balance, NO_PENDING_TOKENS,
    clock, INT64_TAG, balance, INT64_TAG, fraction, INT64_TAG, clock)
  stored_values[key_index] = value
  write_value(key_index, value, time_until_full)
  return balance
end

