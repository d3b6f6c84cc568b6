"""Puts real logs of the Hugging Face Trainer through the rule `diverged`.

    python benchmarks/detection/trainer_logs.py FOLDER

It judges every JSON file under FOLDER as a `trainer_state.json`, and prints what the rule says of
each, and the totals. With no FOLDER it lists the public files that docs/history.md reports on, by
GitHub repository, commit and path. They are their authors' own, and are not copied here.
"""

import sys
from collections import Counter
from pathlib import Path

from kfac_cli.commands.history.losses import curves_of
from kfac_cli.commands.history.rules.diverged import describe
from kfac_cli.commands.history.setbacks import Kind, setbacks
from kfac_cli.sources.layouts.records import trainer_log

# The rule was mended on these.
FIRST_LOGS = """\
10844110/t5-summarization-demo bf0ebb2464f6b3c2d6eec7df995767d2de010633 trainer_state.json
Anitha1406/English_To_Colloquial_Telugu_Translation_model 2967a72144e0365b3833271e6664fdecb881f90a trainer_state.json
AriesChen-UPC/GeoLLM a1c0e314b27ecdf1e418313603e65ec9a9700a17 trainer_state.json
BugraAlmas7/Code-Archaeologist 5a718107cf16f5aa59ff84f49eefb1f073d620f3 trainer_state.json
Clound-Computing/2021290246 d21eb0d97ce2022c25ffc8efeefee26394cee18a trainer_state.json
CoralReefFish/whisper-tiny-nbaiLab 975bb203671a1e0ba714a7489a9ab7a169c049b0 trainer_state.json
Daniel-Dan-Espinoza/gpt4-x-alpaca-13b-native-4bit-128g d0dda7ac923d2656c490fb979312f250b433ff0e trainer_state.json
Emon2358/serial-lain-ai ac91134711687cf921a733b5aed0729c4e3b3a7b trainer_state.json
Fujump/qlora 81b77442292ad62fd0caca16acaf54554e9288ab output/trainer_state.json
HangerYang/Star 57f493e9bf4b61732c607bb21eea01660a87ac59 trainer_state.json
HenokB/amharic-to-geez 26cf03811d9a9ef986901dd8c3b020e2420a109a trainer_state.json
Jaong/Checkpoint-of-CPT 6a9b832a2ca4c5f3b2dc273070e70159e1aadd8f trainer_state.json
JasonZeng24/HallucinationDetection 119235433fe26269e2cd3e9fe214d7ee3a7fb90a trainer_state.json
Jimmy-Mendez/canine-model 4b64c64f0226a38e57902b399edbde134e63c5ce trainer_state.json
LaziestCactus/GPTLoRA 0033ffbe8f3360fc4007cdc50d5f54272f91393c results/checkpoint-7500/trainer_state.json
Lina8822/EdgeAI-Optimizer-Comparison 3a07f17ad1133d661f50321792d1733d29dc4c6d trainer_state.json
Mohammed20201991/DataSets 422ac67334bebcd53fe21a245a7ac604af0f2b9f trainer_state.json
Nicolassalvan/mti881-projet2 29022cf1db2f76cf306ecf7f1a6d790dd5c00bf0 ResultsEtape1/default (learning rate 5e-5)/trainer_state.json
Nicolassalvan/mti881-projet2 29022cf1db2f76cf306ecf7f1a6d790dd5c00bf0 ResultsEtape1/optunaTestTotal/checkpoints/trial_9_20250412_153230/trainer_state.json
Nicolassalvan/mti881-projet2 29022cf1db2f76cf306ecf7f1a6d790dd5c00bf0 ResultsEtape3/trainer_state.json
Nicolassalvan/mti881-projet2 29022cf1db2f76cf306ecf7f1a6d790dd5c00bf0 ResultsEtape4/BalancedLossAvecOptunaMaisJeCroisJaiMerdeAvecNumTrainEpoch/trainer_state.json
Nicolassalvan/mti881-projet2 29022cf1db2f76cf306ecf7f1a6d790dd5c00bf0 ResultsEtape4/BalancedLossSansOptuna/trainer_state.json
Nicolassalvan/mti881-projet2 29022cf1db2f76cf306ecf7f1a6d790dd5c00bf0 ResultsEtape4/FocalLossSansOptuna/trainer_state.json
O5-7/chat_glm2_in4_LIL_prefix 4953fe4784832f7cfc9b65e083e740d84e1eb363 trainer_state.json
Priyanshisharma22/fake-news fb402ab9ce85efa5dc1080f4ff53cdf8349e0934 results/checkpoint-8000/trainer_state.json
ShashankBommana/DNABERT-2 fb82c1f34060e7ea4ea17cff5122ae7a629451ef trainer_state.json
XXX616519/CogniDet_Repository 738cdd49d7b0191af6248b7c817494d9dbc926eb trainer_state.json
aarugunj27/EnzymeKcatAnaylsis 70858ba08a57bcbcfbae5a231f53ce3e3ccc6704 results/checkpoint-1281/trainer_state.json
aigoncharov/trainer_state_viz dadf91ac27c15f8dfe035445c3d969a7871fb94e trainer_state.json
anonymousgigachad/llm-training 52ce4773a8eb40941e347eaa82c0c4ebce82dd3a trainer_state.json
ljh696/MetaMath 95fb80fb3243ff5feae0efcf0284f93ff3dcdebe output/trainer_state.json
paulohenriquecrs/RoBERTa_SEQ_CLS_LoRA_Portuguese 422d1e55040094560ef427d0c20f0b7807602aa3 results/checkpoint-8610/trainer_state.json
poludmik/qlora-fine-tune c54da2925f155109e92e73e370aacc886848447c output/trainer_state.json
protaxY/MAI_Moscow_3D_segmentation fa610cc1b8b25c20211e55de46e9ed3629d1fd98 checkpoint-500/trainer_state.json
sherryxzhao/lora_alpaca f7e8419de01067c8b59aad035f025c175314cece output/trainer_state.json
subro608/Deep_learning_Bert_project2 cd8a12138f231694bd6f06c660fe1c1d683958b7 checkpoint-2400/trainer_state.json
yc1999/stanford_alpaca 96f9f4ca4fb83c1f1624f871c703ea9eae5c4faf output/trainer_state.json
"""  # noqa: E501
# These were looked at only once it was fixed.
HELD_OUT_LOGS = """\
ChenguangYang96UCR/KG-LLM c8c587483642a980a8e030ecc3625bcc67405b15 outputs/trainer_state.json
Dude-0313/LogClassifier_Roberta_V1 19b30b0e87bb3a2a9bc94e7027f8774f4fe025c5 output/trainer_state.json
HanGyeol-Yoo/sentence_interpolation_AiMalpyeong 6b28680554c74f9c115f4a406ed60ee22324cc78 output/trainer_state.json
Hristo-Karagyozov/large-language-models 3f789c5e1e3063b5d915f55ef08f41e0aa982fbd results/checkpoint-2500/trainer_state.json
Jaypee34/Sentiment-Analysis-for-Customer-Feedback 1e3f1967791af922d13a34ee87ced51011674b9a Results/trainer_state.json
M-Aidil-Fitrah/drowsy-driver-detection b6553c69759f13d48b8238978d064772e3fd40c0 trainer_state.json
MarcT03/Recipe-Generator fe953a8681a38b3139cb17d63c5a48bfd50f8c70 results/checkpoint-1302/trainer_state.json
MaximilianoPona/image_classification_irrigation_systems 70f5fc755866abad70ebb80d71a03195e60abd39 trainer_state.json
MemaSp/FT-Llama2-HRChatbot cae52fe851e8a7876bbfc58a4fbecb1afa6a7fd9 outputs/trainer_state.json
Merlinmy/Whisper_small_hi dc54fe4c62c19ab761b4ff9ad712f6cf202173f7 trainer_state.json
NijatZeynalov/mT5-based-azerbaijani-news-summarize 0bcec8a01b1505f5897ad193716f3cea7b1877cd trainer_state.json
P4P4N1CK/whisper-large-v2-japanese-5k-steps 484b1d2bbb58a6a2c8c4cf8ede4dc45f988bc79a last-checkpoint/trainer_state.json
RohitBind123/falcon-lora-imdb-sentiment e6de0d5fa740a7c37afa23c2a403c6f8c38f2f32 trainer_state.json
RunyararoEs/Deep-Learning-Final-Project 25cf5da27e7481dcd765caf6ebecb2da48c2708d trainer_state.json
Tanisha-anshu/OpenAi-Whisper-small-Braj 7aaefa2bc5dedbd539bd1abc4775281730499966 trainer_state.json
Tashu014/lora-imdb-distilbert b43db57b9033dee045e6f1e984f984c3adb6607b trainer_state.json
TeyKra/LLM-Fine-tuning-on-Rust 9cbea952727b93a9b9ede0c286e1789f722f682e trainer_state.json
Yosef-Ali/amharic-llm-finetuning f25f4f7043f40bb35cc5638eab784ba0ddabfa4e legacy/experiments/results/checkpoint-1886/trainer_state.json
Yosef-Ali/amharic-llm-finetuning f25f4f7043f40bb35cc5638eab784ba0ddabfa4e models/amharic-lora-advanced/checkpoint-500/trainer_state.json
Ysn-Ir/medBot-finetuning-part 8a0d0ffa8e5597f8b278f80a04b03386599e0bd9 trainer_state.json
aaghaazkhan/law-llm 2cb4cc0f549d66411ec406f11bbe691d406d79ca trainer_state.json
akanksha28pathak/SmolVLM_EndoscopyQA b2dd0bb458d665d6229423b437f85d9124717059 trainer_state.json
anthonyrathe/fixed-whisperv2-flemish 9a5b89dff5bd5b396caeb678b02592358fce03a5 trainer_state.json
arizalatansa/text_summarization d0f6b71580b37231647abcd07a17bea7dc38c433 results/checkpoint-6000/trainer_state.json
arkB/morazubot_v4 c4f302e9fe22fdbf83eefb77a2a15c90bed7a52d output/trainer_state.json
chandlerzuo/rlhf_recsys 6fd3d4f0bed96a51409097dd426bf0bb01aaf692 outputs/trainer_state.json
dmcheon/ner_for_jd caf6d852d1e9a7af8dff2441c0822f11b3117a26 outputs/trainer_state.json
lukhha/Pio-NER 1cf4721e9c9f4c185b61fb596b673b822ad06c54 results/checkpoint-2500/trainer_state.json
matthewwhite1/rprogrammingllama 25559d69fa142d8b66b63f0d13dbc593379d263d results/checkpoint-1064/trainer_state.json
selvxhini-10/Finetuned-Sentiment-Analysis 92aeba012db9de263fc51390b0d91e4651710113 results/checkpoint-7500/trainer_state.json
syGOAT/Mistral-v0.2-Translator-bf16 4a1ee35297438df1386c07767af1dbeb7e5f5ea8 trainer_state.json
zedd-08/llama2 089b11a25b67e0f794a5074fc17acc3fbf1158cf outputs/trainer_state.json
"""  # noqa: E501


def verdict_on(path: Path) -> str:
    """Print the setbacks in the log at `path`, and return the gravest thing that is said of it."""
    curves = curves_of([(0, trainer_log(str(path)))])
    if curves.judged is None or len(curves.judged.steps) < 3:
        return "fewer than three losses"
    found = setbacks(curves)
    for setback in found:
        print(f"{path.name}: {setback.kind.name.lower()}: {describe(setback)}")
    kinds = {setback.kind for setback in found}
    if Kind.DIVERGENCE in kinds:
        return "error"
    if Kind.SPIKE in kinds:
        return "warning"
    return "note" if kinds else "quiet"


def main() -> None:
    """Judge the folder that the command line names, or list the public files."""
    if len(sys.argv) == 1:
        print(FIRST_LOGS, HELD_OUT_LOGS, sep="\n", end="")
        return
    totals = Counter(verdict_on(path) for path in sorted(Path(sys.argv[1]).rglob("*.json")))
    for verdict, number in totals.most_common():
        print(f"{number:5} {verdict}")


if __name__ == "__main__":
    main()
