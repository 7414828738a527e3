class Llama:
    methods = ("evs",)
