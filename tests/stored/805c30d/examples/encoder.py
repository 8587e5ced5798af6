from bert_jax import core, load

bert = load("google-bert/bert-base-uncased")
ids = bert.tokenizer.piece_ids(["A text.", "Another."])
batch = core.lay_out([core.join(bert.tokenizer, each) for each in ids], [[0, 1]], 16, slots=2)
states = core.Encoder(bert.config).apply({"params": bert.params["encoder"]}, batch)  # [1, 16, 768]
