-- Runs every command that the other scripts use on KEYS[1], and deletes that key. Returns the commands that the user's
-- ACL denies, or the first other error. Keep the list equal to the one in docs/fleet.md.
--
-- `SET` is the first write, because a server that is out of memory accepts any write that follows a deletion.

local key = KEYS[1]
local commands = {
  { 'TIME' },
  { 'SET', key, 0 }, { 'MGET', key }, { 'EXISTS', key }, { 'GETRANGE', key, 0, 0 },
  { 'PERSIST', key }, { 'PEXPIRE', key, '60000' }, { 'DEL', key },
  { 'HSET', key, 0, 0 }, { 'HGET', key, 0 }, { 'HMGET', key, 0 }, { 'HGETALL', key }, { 'HLEN', key }, { 'HDEL', key, 0 },
  { 'ZADD', key, 0, 0 }, { 'ZCARD', key }, { 'ZRANGE', key, 0, 0 }, { 'ZRANGEBYSCORE', key, 0, 0 },
  { 'ZREVRANGEBYSCORE', key, 0, 0 }, { 'ZREMRANGEBYRANK', key, 0, 0 }, { 'ZREMRANGEBYSCORE', key, 0, 0 },
}

local denied_commands = {}
for _, command in ipairs(commands) do
  local reply = redis.pcall(unpack(command))
  local message = type(reply) == 'table' and reply.err
  -- The text of a denial changed in Redis 7.2.
  if message and (message:find('The user executing the script') or message:find('ACL failure')) then
    denied_commands[#denied_commands + 1] = command[1]
  -- After a denied deletion, the key has the wrong type for the following commands.
  elseif message and not (#denied_commands > 0 and message:find('WRONGTYPE')) then
    -- Redis 6 prefixes the error with its location in the script.
    message = message:gsub('^@user_script: %d+: %-?', '')
    if not message:find('^%u+ ') then message = 'ERR ' .. message end
    return { err = message .. ' (from ' .. command[1] .. ')' }
  end
end
if #denied_commands > 0 then redis.pcall('DEL', key) end
return denied_commands
