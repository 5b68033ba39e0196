# As gkd, with the teacher behind a server. Add data.train and data.eval.
# For 2 CPU cores, where it has been run.
# First start: glassloop serve HuggingFaceTB/SmolLM2-360M-Instruct
extends: gkd
teacher: {model: null, url: "http://127.0.0.1:8000"}
objective: {top_k: 20, top_k_tail: true}  # a server gives only its likeliest tokens
