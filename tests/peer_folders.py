"""Builds model folders with random settings, and prints what their own libraries make of them.

Run by a Python that has transformers and sentence-transformers: FOLDER FIRST_SEED COUNT
"""

import io
import json
import pathlib
import random
import string
import sys

import sentence_transformers as st
import sentencepiece
import tokenizers
import torch
import transformers as hf
from sentence_transformers.sentence_transformer import modules
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

TEXTS = [
    "The Zorbitol is on wifi-7.",
    "  Café\tnaïve  ΟΔΟΣ 東京 🙂, [E1] Ada [/E1] <e1>x</e1>\n",
    "don't " + "a" * 120,
]
PAIR = "Where is Ada?", "Ada lives in Oslo near the river."
CORPUS = [*TEXTS[:2], *PAIR, string.printable] * 3
DECODER_LIKE = "EuroBert", "Ultrabert"
UNIGRAM = "XLMRoberta", "Albert", "DebertaV2", "Camembert", "BigBird"
FAMILIES = ["Bert", "Bert", "DistilBert", "Electra", "Roberta", "Roberta", "NomicBert", "Gte"]
FAMILIES += [*DECODER_LIKE, *UNIGRAM, "DebertaV2"]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
ROLES = dict(
    zip(["cls_token", "pad_token", "sep_token", "unk_token", "mask_token"], SPECIAL, strict=True)
)


def wordpiece(rng, family):
    letters = sorted(
        set("".join(CORPUS) + "".join(CORPUS).lower() + "οδσς") - set(string.whitespace)
    )
    roles = rng.choice([{}, {}, ROLES])
    special = list(roles.values()) or ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocab = [*special, *letters, *(f"##{x}" for x in letters), "the", "Ada", "cafe", "東京"]
    settings = {
        "do_lower_case": rng.random() < 0.5,
        "strip_accents": rng.choice([None, True, False]),
        "tokenize_chinese_chars": rng.random() < 0.7,
    }
    kind = rng.choice([hf.BertTokenizer, hf.BertTokenizer, hf.DistilBertTokenizer])
    made = kind({token: i for i, token in enumerate(vocab)}, **settings, **roles)
    if rng.random() < 0.3:
        backend = made.backend_tokenizer
        backend.normalizer = rng.choice([normalizers.NFKC(), normalizers.Lowercase(), None])
        backend.pre_tokenizer = rng.choice([pre_tokenizers.Whitespace(), backend.pre_tokenizer])
        inputs = rng.choice(
            [{}, {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}]
        )
        return hf.TokenizersBackend(tokenizer_object=backend, **made.special_tokens_map, **inputs)
    return made


def from_sentencepiece(rng, family, folder):
    """The folder gets only that model, as the older releases have it."""
    special = {
        "DebertaV2": {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "pad_piece": "[PAD]"}
        | {"bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"},
        "Albert": {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1}
        | {"control_symbols": ["[CLS]", "[SEP]", "[MASK]"]},
        "BigBird": {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
        | {"user_defined_symbols": ["[CLS]", "[SEP]", "[MASK]"]},
    }.get(family, {})
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(model := io.BytesIO()),
        vocab_size=130,
        hard_vocab_limit=False,
        normalization_rule_name=rng.choice(["nmt_nfkc", "nmt_nfkc", "identity"]),
        minloglevel=2,
        **special,
    )
    kind = getattr(hf, f"{family}Tokenizer")
    folder.mkdir(parents=True)
    (folder / kind.vocab_files_names["vocab_file"]).write_bytes(model.getvalue())
    keys = {"DebertaV2": ["do_lower_case", "split_by_punct"], "Albert": ["keep_accents"]}
    settings = {key: rng.random() < 0.5 for key in keys.get(family, ())}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return kind.from_pretrained(folder)


def learnt(rng, family):
    """Byte-level BPE or unigram, in the family's own class or in the plain one."""
    prefix = rng.random() < 0.5
    if family in ("Roberta", *DECODER_LIKE):
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=290, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(CORPUS, trainer)
        model = json.loads(backend.to_str())["model"]
        own = hf.RobertaTokenizer(
            model["vocab"],
            list(map(tuple, model["merges"])),
            add_prefix_space=prefix,
            trim_offsets=rng.random() < 0.7,
        )
        if family in DECODER_LIKE:
            templates = [
                ("$A </s>", "$A </s> $B </s>"),
                ("<s> $A", "<s> $A <s> $B"),
                ("<s> $A </s>", "<s> $A </s> <s> $B </s>"),
                ("$A </s>", "$A $B:1"),
            ]
            ends = [("<s>", 0), ("</s>", 2)]
            backend.post_processor = processors.TemplateProcessing(*rng.choice(templates), ends)
            roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
            return hf.TokenizersBackend(tokenizer_object=backend, mask_token="<mask>", **roles)
        if rng.random() < 0.6:
            return own
        steps = [
            pre_tokenizers.Whitespace(),
            pre_tokenizers.ByteLevel(),
            pre_tokenizers.Punctuation(),
        ]
        backend.pre_tokenizer = rng.choice([backend.pre_tokenizer, pre_tokenizers.Sequence(steps)])
        backend.post_processor = rng.choice(
            [
                processors.RobertaProcessing(("</s>", 2), ("<s>", 0)),
                processors.BertProcessing(("</s>", 2), ("<s>", 0)),
                processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 2)]),
            ]
        )
        return hf.TokenizersBackend(tokenizer_object=backend, **ROLES)
    pieces = sorted(
        {*"".join(CORPUS).lower(), "A", "T", "▁", "▁the", "▁is", "▁A", "da"}
        - set(string.whitespace)
    )
    if family == "Albert":
        vocab = [
            (x, -float(i))
            for i, x in enumerate(["<pad>", "<unk>", "[CLS]", "[SEP]", "[MASK]", *pieces])
        ]
        return hf.AlbertTokenizer(
            vocab, do_lower_case=rng.random() < 0.5, keep_accents=rng.random() < 0.5
        )
    return hf.XLMRobertaTokenizer(
        [(x, -float(i)) for i, x in enumerate(SPECIAL + pieces)], add_prefix_space=prefix
    )


def make_tokenizer(rng, family):
    is_learnt = family in ("Roberta", "XLMRoberta", "Albert", *DECODER_LIKE)
    made = (learnt if is_learnt else wordpiece)(rng, family)
    if rng.random() < 0.4:
        flags = {flag: rng.random() < 0.3 for flag in ("lstrip", "rstrip", "single_word")}
        made.add_tokens(["zorbitol", tokenizers.AddedToken("wifi-7", **flags)])
    if rng.random() < 0.4:
        made.add_special_tokens({"extra_special_tokens": ["[E1]", "[/E1]", "<e1>"]})
    return made


def make_model(rng, family, tokenizer, head):
    shape = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "initializer_range": 0.3,
    }
    shape |= {"hidden_dim" if family == "DistilBert" else "intermediate_size": 16}
    shape |= {"embedding_size": 4} if family in ("Albert", "Electra") else {}
    shape |= {
        "vocab_size": 320,
        "max_position_embeddings": 258,
        "pad_token_id": tokenizer.pad_token_id,
    }
    if family == "DebertaV2":
        shape |= {"relative_attention": True, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
        shape |= {"pos_att_type": "p2c|c2p", "position_biased_input": False, "position_buckets": 8}
    if family in DECODER_LIKE:
        shape |= {"num_key_value_heads": rng.choice([1, 2]), "bos_token_id": 0, "eos_token_id": 2}
    elif family != "DistilBert":
        shape["layer_norm_eps"] = rng.choice([1e-12, 1e-12, 1e-2])
    if rng.random() < 0.25:
        activation = "activation" if family == "DistilBert" else "hidden_act"
        shape |= rng.choice([{activation: "relu"}, {activation: "gelu_new"}, {"is_decoder": True}])
    if head == "ForMaskedLM":
        shape["tie_word_embeddings"] = rng.random() < 0.5
    if head == "ForSequenceClassification":
        shape["problem_type"] = rng.choice([None, "regression", "multi_label_classification"])
        shape["id2label"] = dict(enumerate("abc"))
    model = getattr(hf, family + head)(getattr(hf, f"{family}Config")(**shape))
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def edit_settings(rng, folder):
    """As a user or an older release would have left them."""
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_text())
    changes = [
        {"truncation_side": "left"},
        {"model_max_length": 24},
        {"split_special_tokens": True},
    ]
    changes += [
        {key: not settings[key]} for key in ("do_lower_case", "add_prefix_space") if key in settings
    ]
    for change in rng.sample(changes, rng.randrange(3)):
        settings |= change
    spec = json.loads((folder / "tokenizer.json").read_text())
    if settings["tokenizer_class"] == "BertTokenizer" and rng.random() < 0.4:
        (folder / "tokenizer.json").unlink()
        vocab = spec["model"]["vocab"]
        (folder / "vocab.txt").write_text(
            "".join(f"{token}\n" for token in sorted(vocab, key=vocab.get))
        )
        added = {token.pop("id"): token for token in spec["added_tokens"]}
        if rng.random() < 0.5:
            settings["added_tokens_decoder"] = added
        else:
            ids = {token["content"]: i for i, token in added.items() if i >= len(vocab)}
            (folder / "added_tokens.json").write_text(json.dumps(ids))
    elif settings["tokenizer_class"] == "RobertaTokenizer" and rng.random() < 0.4:
        (folder / "tokenizer.json").unlink()
        (folder / "vocab.json").write_text(json.dumps(spec["model"]["vocab"]))
        merges = ["#version: 0.2", *map(" ".join, spec["model"]["merges"]), ""]
        (folder / "merges.txt").write_text("\n".join(merges))
        settings["added_tokens_decoder"] = {x.pop("id"): x for x in spec["added_tokens"]}
    file.write_text(json.dumps(settings))


def as_embedder(rng, folder):
    modes = rng.sample(modules.Pooling.POOLING_MODES, rng.choice([1, 1, 2]))
    first = modules.Transformer(str(folder), max_seq_length=rng.choice([None, 20]))
    steps = [first, modules.Pooling(8, modes, include_prompt=rng.random() < 0.5)]
    if rng.random() < 0.5:
        activation = rng.choice([torch.nn.Tanh, torch.nn.Identity, torch.nn.GELU, torch.nn.ELU])()
        steps.append(modules.Dense(8 * len(modes), 6, rng.random() < 0.7, activation))
    steps += [modules.Normalize()] * (rng.random() < 0.5)
    more = rng.choice([{}, {"default_prompt_name": "query"}]) | {
        "truncate_dim": rng.choice([None, 4])
    }
    st.SentenceTransformer(modules=steps, prompts={"query": "Query: "}, **more).save(
        str(folder), create_model_card=False
    )


def observe(folder):
    tokenizer, config = (x.from_pretrained(folder) for x in (hf.AutoTokenizer, hf.AutoConfig))
    found = tokenizer(TEXTS, return_offsets_mapping=True)
    seen = {"ids": found["input_ids"], "offsets": found["offset_mapping"]}
    if (folder / "modules.json").exists():
        return seen | {
            "embed": st.SentenceTransformer(str(folder)).encode(TEXTS, batch_size=1).tolist()
        }
    model = getattr(hf, config.architectures[0]).from_pretrained(folder).eval()
    # ALBERT was trained with types, which its tokenizer gives only when it is asked.
    typed = {"return_token_type_ids": True} if config.model_type == "albert" else {}
    inputs = tokenizer(*PAIR, return_tensors="pt", **typed)
    if config.model_type == "distilbert":
        inputs.pop("token_type_ids", None)
    seen["encode"] = model(**inputs, output_hidden_states=True).hidden_states[-1][0].tolist()
    if "Sequence" in config.architectures[0]:
        pipeline = hf.pipeline("text-classification", model, tokenizer=tokenizer, top_k=None)
        seen["classify"] = [
            {x["label"]: x["score"] for x in own} for own in pipeline(TEXTS, truncation=True)
        ]
    if "Masked" in config.architectures[0]:
        ids = list(found["input_ids"][0])
        ids.insert(
            place := len(ids) - (ids[-1] in tokenizer.all_special_ids), tokenizer.mask_token_id
        )
        logits = model(torch.tensor([ids])).logits[0, place, : len(tokenizer)]
        seen["fill_mask"] = logits.softmax(0).topk(3).values.tolist()
    return seen


def build(folder, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    head = rng.choice(["ForSequenceClassification", "ForMaskedLM", "Model"])
    is_older = family in UNIGRAM[2:] or family in UNIGRAM and rng.random() < 0.5
    tokenizer = from_sentencepiece(rng, family, folder) if is_older else make_tokenizer(rng, family)
    if is_saved := not is_older or rng.random() < 0.3:
        tokenizer.save_pretrained(folder)
    model = make_model(rng, family, tokenizer, head)
    model.save_pretrained(folder)
    if head == "Model":
        as_embedder(rng, folder)
    elif rng.random() < 0.3:
        (folder / "model.safetensors").unlink()
        is_zip = rng.random() < 0.5
        torch.save(
            model.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip
        )
    if is_saved:
        edit_settings(rng, folder)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    top, first, count = pathlib.Path(sys.argv[1]), *map(int, sys.argv[2:])
    seen = {}
    for seed in range(first, first + count):
        if not (folder := top / str(seed)).exists():
            build(folder, seed)
        if (folder / "config.json").exists():
            seen[seed] = observe(folder)
    print(json.dumps({"texts": TEXTS, "pair": PAIR, "folders": seen}))
