import pytest

from data_pipelines.sample import Sample
from grounding.labelling.absent_phrases import PhrasePool
from grounding.labelling.candidate_phrases import candidate_groups
from grounding.labelling.english import singular


@pytest.mark.parametrize(
    ("caption", "phrases"),
    [
        ("A colorful kite made of paper", "colorful kite|paper"),
        ("The cake is delicious, healthy and very colorful.", "cake"),
        ("A dog quickly chases a ball", "dog|ball"),
        ("A woman drinks wine", "woman|wine"),
        ("Two dogs watch birds", "dogs|birds"),
        ("A train heads north past the bus stops", "train|bus stops"),
        ("A girl painting a fence near a painting", "girl|fence|painting"),
        ("Cars parked by parking meters", "Cars|parking meters"),
        ("A snow covered bench and a broken vase", "snow covered bench|broken vase"),
        ("A sports car and a t-shirt", "sports car|t-shirt"),
        ("An orange and white cat sniffs an orange", "white cat|orange"),
        ("A man in red can reach the trash can", "man|trash can"),
        ("A slice of pizza beside pizza slices", "pizza|pizza slices"),
        ("Boys playing baseball with a baseball", "Boys|baseball"),
        ("a tram in Lisbon and an old Frisbee", "tram|old Frisbee"),
        ("A television, an ambulance and a remote control", "television|ambulance|remote control"),
        ("A beautiful view of a pizza place in the city at night", ""),
        ("Happiness, freedom and the importance of education", ""),
        ("It\u2019s 2020, and they're smiling!", ""),
        ("A zorbulator beside a quokka", "zorbulator|quokka"),
        ("", ""),
    ],
)
def test_only_noun_phrases_that_may_name_objects_are_candidates(caption, phrases):
    assert "|".join(caption[slice(*group[0])] for group in candidate_groups(caption)) == phrases


def test_plurals():
    plurals = "cups glasses benches boxes puppies cookies shelves gloves women people tomatoes shoes bus dress skis"
    singulars = "cup glass bench box puppy cookie shelf glove woman person tomato shoe bus dress ski"
    assert list(map(singular, plurals.split())) == singulars.split()


def test_the_pool_offers_only_what_the_captions_leave_out():
    pool = PhrasePool(["A man with red cups", "A zebra on a sunny day", "Two zebras", "A bench"])
    sample = Sample("a", b"", ("A skier holds a cup", "Benches"))
    assert pool.unmentioned(sample) in (["zebra"], ["zebras"])
    assert PhrasePool([]).unmentioned(sample) == []


def test_the_draw_depends_on_the_sample_alone():
    pool = PhrasePool(f"a thing{letter}{other}x" for letter in "abcdefgh" for other in "abcdefgh")
    first, second = Sample("a", b"", ("a cup",)), Sample("b", b"", ("a cup",))
    drawn = pool.unmentioned(first)
    assert len(set(drawn)) == 16 and pool.unmentioned(second) != drawn and pool.unmentioned(first) == drawn


@pytest.mark.parametrize(
    ("caption", "noun"),
    [
        ("Un perro negro corre por la playa", "perro"),
        ("Ein brauner Hund läuft im Park", "Hund"),
        ("Un chien court sur la plage", "chien"),
        ("Un gato negro", "gato"),
        ("Perro negro corriendo rápido", "Perro"),
        ("Собака бежит", "Собака"),
    ],
)
def test_in_another_language_any_word_is_a_candidate_and_none_is_absent(caption, noun):
    assert noun in [caption[start:end] for group in candidate_groups(caption) for start, end in group]
    assert PhrasePool([caption]).unmentioned(Sample("a", b"", ("a cup",))) == []
    assert PhrasePool(["a cup"]).unmentioned(Sample("a", b"", (caption,))) == []
