"""Maps and routes each block for its sinks, in a Faust app."""
