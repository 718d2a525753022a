"""The client's party behind an OpenAI-compatible HTTP endpoint.

`app` guards and routes requests, `bodies` says what they may hold, and `engine` runs them one at a time. `completions`
and `tasks` turn each kind into work for the parties, and its result into a reply.
"""
