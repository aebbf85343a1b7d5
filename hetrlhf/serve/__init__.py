"""The server behind `hetrlhf serve`, and its labelling page. It needs the `serve` extra."""
