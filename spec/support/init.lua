-- All that specs share, under one name. Whatever these start ends with the spec, `describe` or file that started it.

local App = require "spec.support.app"
local Process = require "spec.support.process"
local scope = require "spec.support.scope"
local scratch = require "spec.support.scratch"

return {
  -- The path of the sanitizers' runtime, if this is their build.
  asan = scratch.read("/proc/self/maps"):match "/%S*/libasan%.so%S*",

  eventually = require "spec.support.eventually",
  cleanup = scope.cleanup,
  on_failure = scope.on_failure,
  once = scope.once,

  name = scratch.name,
  folder = scratch.folder,
  read = scratch.read,
  write = scratch.write,

  start = Process.start,
  run = Process.run,
  app = App.new,

  servers = require "spec.support.servers",
  redis = require "spec.support.redis",
  amqp = require "spec.support.amqp",
  management = require "spec.support.management",
  proxy = require "spec.support.proxy",
  certificates = require "spec.support.certificates",
}
