-- The entry point: decides each call of the batch, writes the modified states, and returns the concatenated replies.
--
-- A packed call is an operation count and a repeat count, followed by its operations. An operation is an opcode, the
-- indices of its key and its log in KEYS (0 for no log), the index of its policy in ARGV, an amount and an operand.
-- The last two are doubles and the others are 16-bit integers, all little-endian.

local packed_calls = ARGV[2]
local offset = 1
local reply_parts = {}
local part_count = 0
-- The replies of the fast paths differ only in their last field, as long as the amount is the same.
local grant_prefix, grant_prefix_amount
while offset <= #packed_calls do
  local operation_count, repeat_count, opcode, key_index, log_index, policy_index, amount, operand
  operation_count, repeat_count, opcode, key_index, log_index, policy_index, amount, operand, offset =
    unpack_struct('<HHHHHHdd', packed_calls, offset)
  local reply
  if operation_count == 1 then
    local policy = policies[policy_index]
    local balance
    if opcode == DEBIT and repeat_count == 1 and amount == operand and amount > 0 and not states[key_index] then
      if policy.bucket_decode_format then balance = try_fast_bucket_debit(key_index, policy, amount) end
      balance = balance or policy.encoded_size and try_fast_debit(key_index, log_index, policy, amount)
    end
    if balance then
      if amount ~= grant_prefix_amount then
        grant_prefix, grant_prefix_amount = pack_struct('<dddddd', GRANTED, 1, amount, 0, 1, clock), amount
      end
      part_count = part_count + 1
      reply_parts[part_count] = grant_prefix
      reply = pack_struct('<d', balance)
    else
      reply = decide_single(repeat_count, opcode, key_index, log_index, policy_index, amount, operand)
    end
  else
    local debits = {}
    for index = 1, operation_count do
      if index > 1 then
        opcode, key_index, log_index, policy_index, amount, operand, offset =
          unpack_struct('<HHHHdd', packed_calls, offset)
      end
      debits[index] =
        { opcode = opcode, key_index = key_index, log_index = log_index, policy_index = policy_index, tokens = amount }
    end
    reply = decide_group(debits)
  end
  part_count = part_count + 1
  reply_parts[part_count] = reply
end

for key_index in pairs(is_modified) do
  local state = states[key_index]
  local now = state[STATE_TIME]
  -- A key expires when its pause has ended and all its records are full.
  local expires_at = state[STATE_PAUSED_UNTIL]
  for index = FIRST_RECORD, #state do
    local full_at = state[index][FULL_AT]
    if full_at > expires_at then expires_at = full_at end
  end
  if expires_at <= now then
    redis_call('DEL', KEYS[key_index])
  else
    local record = state[FIRST_RECORD]
    local is_simple_state = record and not state[SECOND_RECORD] and record[PENDING_TOKENS] == 0
      and state[STATE_SKEW] == 0 and state[STATE_PAUSED_UNTIL] <= now
    local policy = is_simple_state and policies[record[SIGNATURE]]
    if policy and #record == policy.field_count then
      write_value(key_index, encode_fixed_layout(policy, record, now), expires_at - now)
    else
      write_value(key_index, encode_msgpack(state), expires_at - now)
    end
  end
end
return table.concat(reply_parts)
