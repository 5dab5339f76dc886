"""The router's side of a reply that passes through a gateway, which lets the reply outlive the router.

A reply depends only on the request's body, its `ReplyIdentity`, and the batches of tokens that it has been given.
`relayed_reply` sends the gateway a journal of those beside the reply's bytes, in `relay_frames`. If the router is lost,
the gateway sends the body and the journal to another. There `resumption` puts the tokens back in the requests, and the
same code makes the same reply again, in silence, until it reaches the end of the journal.
"""
