"""`torch._dynamo.variables`. Capture has its own way to follow values, so little is here."""
