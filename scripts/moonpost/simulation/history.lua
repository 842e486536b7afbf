-- What happened in one run, as the app and the servers saw it. Nothing here is taken from the roles' own accounts.

local amqp = require("moonpost.native").amqp
local text = require "moonpost.text"

---One call of a handler.
---@class moonpost.simulation.Call
---@field number integer
---@field story moonpost.simulation.Story
---@field attempt integer
---@field leased integer The moment at which its lease was asked for.
---@field began integer
---@field began_at number By the world's clock.
---@field ended_at? number Absent if its worker died.
---@field round integer
---@field ahead boolean It was claimed before a slot was free.
---@field tried? boolean It ran a canary's code.
---@field writes string[]
---@field sends moonpost.simulation.Send[]
---@field charges integer How many calls before it had failed for reasons of their own.
---@field stuck? boolean It was last seen in a long wait for RabbitMQ or Redis.
---@field passed moonpost.simulation.Wait[] The waits that have returned to it.
---@field wait? moonpost.simulation.Wait One that has not.
---@field parks? boolean It has ended at that wait.
---@field undoable string[] The steps with an `undo` that have returned to it.
---@field asked_undo? boolean
---@field ending? "undone"|"cancelled"

---@class moonpost.simulation.Commit
---@field call moonpost.simulation.Call
---@field time number By Redis's clock.
---@field at number By the world's.
---@field moment integer

---@class moonpost.simulation.StepRun
---@field call moonpost.simulation.Call
---@field name string
---@field once boolean
---@field key string
---@field failed? boolean

---All about one message and one consumer.
---@class moonpost.simulation.Story
---@field consumer string
---@field id string
---@field calls moonpost.simulation.Call[]
---@field commits moonpost.simulation.Commit[] Those that ended it.
---@field waits moonpost.simulation.Commit[] Those that began a wait.
---@field waiting? boolean It has come to rest in a wait that has no timeout.
---@field interrupted? boolean An operator has ended one of its waits.
---@field stored? boolean It is an event, which Redis has kept or which has no key.
---@field steps moonpost.simulation.StepRun[]
---@field kept? table<string, { writes: string[], sends: moonpost.simulation.Send[] }> What each transaction staged.
---@field finished table<string, integer> The moment at which each step first returned to a handler.
---@field charges integer
---@field reruns integer How often an operator allowed an uncertain step to run again.
---@field key? string For a consumer with `ordered` or `per_key`.
---@field parked? boolean It has come to rest in the line of a key that a failure holds.
---@field body? string As its handler saw it.
---@field queued_at? number When it first reached the consumer's queue.
---@field discarded? { moment: integer, round: integer } The last discard of its failure record.
---@field forgotten? boolean A discard has ended it, so a copy that comes later is a new message.
---@field replayed? integer The moment of the last replay.

---All sends of one route and id.
---@class moonpost.simulation.Send
---@field route string
---@field id string
---@field offered? boolean It may arrive.
---@field accepted? boolean It must arrive.
---@field cancelled? boolean
---@field staged? boolean
---@field key? string If it was sent with one, and to go at once.
---@field burst? string Its key for `debounce`.
---@field began? integer
---@field ended? integer The moment from which the ledger is known to have it.
---@field withheld? string Why it must not arrive, unless it is also offered.

---@class moonpost.simulation.History
---@field stories moonpost.simulation.Story[]
---@field sends moonpost.simulation.Send[]
---@field calls moonpost.simulation.Call[]
---@field events moonpost.simulation.Event[] In the order in which Redis kept them.
---@field applied table<string, integer> How often Redis's scripts ran each command on a key of the app's own.
---@field private moments integer
---@field private by_key table<string, any>
---@field private names table<string, string> What consumers' `id` functions have called messages.
local History = {}
History.__index = History

---@return moonpost.simulation.History
function History.new()
  return setmetatable(
    { stories = {}, sends = {}, calls = {}, events = {}, applied = {}, moments = 0, by_key = {}, names = {} },
    History
  )
end

---@return integer moment Orders events that share an instant of the clock.
function History:moment()
  self.moments = self.moments + 1
  return self.moments
end

---@param consumer string
---@param routing_key string
---@param id string
---@return string
local function key_of(consumer, routing_key, id)
  return string.pack("s2s2", consumer, routing_key) .. id
end

---Notes the identity that a consumer's `id` function gave a message.
---@param consumer string
---@param routing_key string
---@param id string
---@param name string
function History:name(consumer, routing_key, id, name)
  self.names[key_of(consumer, routing_key, id)], self.names[key_of(consumer, routing_key, name)] = name, name
end

---@param consumer string
---@param routing_key string
---@param id string The message's own, or its name.
---@return moonpost.simulation.Story
function History:story(consumer, routing_key, id)
  local name = self.names[key_of(consumer, routing_key, id)]
  local key = key_of(consumer, name and "\0" or routing_key, name or id)
  local story = self.by_key[key]
  if not story then
    story = {
      consumer = consumer,
      id = name or id,
      calls = {},
      commits = {},
      waits = {},
      steps = {},
      finished = {},
      charges = 0,
      reruns = 0,
    }
    self.by_key[key], self.stories[#self.stories + 1] = story, story
  end
  return story
end

---@param route string
---@param id string
---@return moonpost.simulation.Send
function History:send(route, id)
  local key = key_of("", route, id)
  local send = self.by_key[key]
  if not send then
    send = { route = route, id = id }
    self.by_key[key], self.sends[#self.sends + 1] = send, send
  end
  return send
end

---@param story moonpost.simulation.Story
---@param attempt integer
---@param leased integer
---@return moonpost.simulation.Call
function History:call(story, attempt, leased)
  local call = { number = #self.calls + 1, story = story, attempt = attempt, leased = leased, writes = {}, sends = {} }
  call.began, call.charges, call.passed, call.undoable = self:moment(), story.charges, {}, {}
  self.calls[call.number], story.calls[#story.calls + 1] = call, call
  return call
end

---@param call moonpost.simulation.Call
---@param time number
---@param at number
function History:commit(call, time, at)
  local commits = call.parks and call.story.waits or call.story.commits
  commits[#commits + 1] = { call = call, time = time, at = at, moment = self:moment() }
  for _, send in ipairs(call.sends) do
    -- A debounced one still has a step to take, but no send that begins from now on may lose to it.
    send.offered, send.accepted, send.ended = true, true, send.ended or self:moment()
  end
end

---@param story moonpost.simulation.Story
---@return moonpost.simulation.Wait? wait The last that it has begun, unless it has ended since.
function History.last_wait(story)
  local wait, commit = story.waits[#story.waits], story.commits[#story.commits]
  return wait and not (commit and commit.moment > wait.moment) and wait.call.wait or nil
end

---@param words string[]
---@return string command Readable, and the same only for the same words.
function History.command(words)
  local quoted = {}
  for index, word in ipairs(words) do
    quoted[index] = word:find "^[%w:._-]+$" and word or ("%q"):format(word)
  end
  return table.concat(quoted, " ")
end

---@param publish moonpost.testing.Message
---@return string? id
function History.id_of(publish)
  local id = amqp.peek(publish.properties)
  return id ~= "" and id or nil
end

---@param story moonpost.simulation.Story
---@return string
function History.title(story)
  return ("message %s of consumer %s"):format(text.quote(story.id), story.consumer)
end

return History
