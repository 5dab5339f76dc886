"""The gateway: every API on one port, in front of any number of routers. It has no tokenizer, and keeps no state.

1. `fleet` finds the routers in DNS, and has each `replica` probed for its model and its health.
2. `gateway_app` receives a request, and `prompt_outline` reads its model and hashes its prompt's prefixes.
3. An `exchange` sends it to the router that `replica_choice` picks, over a `leg`, and to the next if that one is lost.
   Its `itinerary` knows which routers are left to try.
4. `client_reply` passes the router's frames on, and keeps the journal with which the next router resumes.
"""
