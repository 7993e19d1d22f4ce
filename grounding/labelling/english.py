"""English word lists for finding the noun phrases of captions. A word that no list or ending claims is a noun."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SINGULAR_DETERMINERS = _words("a an one each every another this")
DETERMINERS = SINGULAR_DETERMINERS | _words(
    """the these those some any all both no other several many few much more most such various multiple numerous
    my your his her its our their whose two three four five six seven eight nine ten eleven twelve fifteen twenty
    thirty forty fifty hundred thousand million dozen"""
)
ARTICLES_OF_OTHER_LANGUAGES = _words("un une una uno um uma ein eine einem einen einer een le les il der das het")
OBJECT_PRONOUNS = _words("it him them me us you itself himself herself themselves something")
FUNCTION_WORDS = OBJECT_PRONOUNS | _words(
    """i he she we they that there here who whom which what where when why how whether whatever ones others none
    myself yourself ourselves mine yours hers theirs ours anything everything nothing anyone everyone anybody nobody
    everybody someone somebody and or but nor so yet as if than then because though although while whilst until unless
    since once is are was were am be been being has have had having do does did done doing will would shall should
    could may might must cannot not of in on at to for from by with within without into onto upon over under underneath
    above below beneath behind beside besides between among amongst amid amidst near nearby next around across along
    alongside against through throughout thru toward towards inside outside up down off out during about after before
    past beyond atop via per like unlike except despite versus vs plus opposite aboard astride till w
    very too also just only even still almost quite rather somewhat really well now soon often always never ever
    sometimes again already away together apart aside ahead alone abroad forward forwards backward backwards upward
    upwards downward downwards sideways upside overhead outdoors indoors downhill uphill upstairs downstairs downtown
    underwater midair everywhere anywhere somewhere nowhere elsewhere else instead maybe perhaps however either neither
    enough less least twice today tonight tomorrow yesterday yes please etc"""
)

ADJECTIVES = _words(
    """red yellow green blue purple pink brown black white grey gray beige tan gold golden silver bronze maroon navy
    teal turquoise violet crimson khaki blond blonde neon pastel multicolor multicolour color colour dark bright pale
    big small large little tiny huge giant massive enormous mini miniature medium tall short long wide narrow thick
    thin fat slim skinny deep shallow high low steep flat round square oval circular rectangular triangular straight
    old new young elderly ancient modern antique vintage retro classic rustic contemporary traditional teenage senior
    good bad best better worse worst great fine nice pretty cute ugly lovely beautiful handsome elegant fancy plain
    simple perfect awesome cool weird odd strange unique special normal regular typical usual common rare real fake
    hot cold warm wet dry clean dirty neat tidy messy empty full open shut bare blank clear soft hard smooth rough sharp
    heavy fresh ripe unripe raw sweet sour spicy tasty yummy healthy juicy crispy creamy cheesy greasy hearty rotten
    happy sad angry hungry sleepy lazy busy calm quiet loud wild tame funny silly shy proud glad sick ill dead alive
    asleep awake afraid ready able free safe sure fast slow quick strong weak rich poor cheap easy difficult cozy cosy
    comfy sunny cloudy rainy snowy foggy windy stormy icy hazy misty smoky overcast sandy rocky grassy muddy dusty rusty
    leafy hilly bushy woody lush dense sparse barren arid furry fluffy fuzzy hairy shaggy wooly woolly curly wavy shiny
    glossy blurry grainy murky choppy bumpy puffy chubby scruffy sturdy dingy gloomy sporty trendy sexy
    wooden wood metal metallic plastic steel iron leather ceramic porcelain marble granite concrete cement chrome wicker
    cardboard denim cotton wool silk velvet rubber aluminum aluminium brass copper plaid floral ornate
    left right upper lower middle center centre central inner outer rear far close distant adjacent nearest closest
    first second third fourth fifth last final single double triple twin lone solo whole entire half extra main same
    different similar separate own public private urban rural local foreign domestic indoor outdoor northern southern
    eastern western north south east west tropical natural artificial electric digital mechanical industrial commercial
    residential professional personal casual formal military royal official original international national social
    organic historic scenic artistic athletic exotic gigantic majestic automatic aerial vertical horizontal parallel
    upright airborne visible available homemade handmade naked nude barefoot bald pregnant vacant vibrant vivid dim dull
    creepy splendid complete flashy spotty funky skimpy dreary scary smelly sticky dressy brilliant excellent
    asian african american european indian chinese japanese french italian german mexican british english caucasian
    bigger smaller larger taller shorter longer older younger higher darker lighter closer farther further
    biggest smallest largest tallest oldest youngest highest latest late early daily super mid multi non semi"""
)
MODIFIER_OR_NOUN = _words("orange light cream olive peach lime mint rose salmon glass stone brick paper male female")
"""A modifier before an adjective ("light blue"), or when joined to one ("orange and white")."""

VERBS = _words(
    """sit eat wear carry lay lie hold look walk play ride run jump stand go come get give take make put see seem appear
    try use wait throw catch hit kick pull push lean hang talk speak say tell sleep read write smile laugh stare gaze
    graze enjoy prepare contain include show grow live move travel cross climb swim reach perform pose rest serve share
    feed cut bring keep let leave meet gather follow chase leap fall dig chew sing listen learn teach think know want
    need love feel find buy sell send help become begin start finish enter approach surround await admire examine
    attempt celebrate compete decorate wander roam stroll relax soar hover glide kneel crouch bend lift raise grab hug
    kiss lick sniff peek peer shine pour stir wash bake create choose add receive offer provide allow remove adjust
    depict overlook flow splash race dance dive hike jog skate surf toss shake reflect pause pass turn drive fight
    attach arrange describe interact mingle creep explore discover continue remain belong believe
    sat ate eaten wore worn laid lain held rode ridden ran stood went gone came got gotten gave given took taken made
    seen threw thrown caught hung spoke spoken said told slept written shown grew grown swam fed brought kept met leapt
    fell fallen dug sang sung thought knew known found bought sold sent became began begun bent drawn drew driven drove
    flew flown built lit broken frozen hidden torn stuck strung blown woven bitten beaten lost spun swung shook chosen
    slid won paid swept spilt burnt sewn strewn overgrown"""
)
"""Never the name of an object. Their forms in -s count too."""
VERB_OR_NOUN = _words(
    """stand fly watch drink swing slide park ski sail board land head face point wave paddle row pitch bat brush cook
    paint display feature float line cover fill top perch stop stick block balance bounce bite drop roll spray smoke
    skateboard snowboard bike press pet hand dress pick check set work tie flip skip spin sign rock train load steer"""
)
"""Verbs after a subject, and nouns elsewhere."""
NOUNS_WITH_OTHER_ENDINGS = _words(
    """building ceiling painting drawing railing awning clothing bedding icing frosting topping filling stuffing
    dressing pudding dumpling earring ring wing king string swing sling spring duckling seedling sapling sibling
    stocking legging carving fencing scaffolding shelving viking herring starling gosling
    bed shed sled bobsled moped seed weed seaweed reed steed flatbed flowerbed
    fly butterfly dragonfly firefly lily jelly belly bully dolly doily holly trolly family
    table vegetable cable stable turntable timetable convertible bible collectible constable
    fish goldfish starfish jellyfish catfish shellfish swordfish dish radish polish couscous
    olive hive beehive endive chive drive locomotive detective harness lioness
    monument instrument ornament garment condiment document parchment equipment"""
)
MODIFIERS_IN_ING = _words("parking dining cutting living frying washing sewing shopping rocking serving mixing bathing")
"""They make compounds, such as "parking meter", even with no determiner."""

NOT_OBJECTS = _words(
    """photo photograph picture pic image shot snapshot closeup close-up view scene scenery background foreground
    backdrop landscape panorama portrait illustration vector clipart render stock wallpaper video film movie focus
    group couple pair bunch lot number variety assortment collection selection array series row line pile stack heap
    cluster herd flock pack crowd team family kind sort type style amount handful plenty mix mixture range load total
    dozens hundreds thousands thing item object stuff matter material content detail feature part section portion rest
    side front back bottom edge end corner base surface middle center centre area place spot space position location
    direction distance height length width size shape form level angle way route point gap midst interior exterior
    day night morning afternoon evening noon dusk dawn sunset sunrise daytime nighttime daylight time moment minute hour
    week weekend month year century age era season summer winter autumn fall holiday christmas halloween easter birthday
    monday tuesday wednesday thursday friday saturday sunday january february march april june july august september
    october november december weather sunlight sunshine shade shadow rain fog mist wind storm air sky horizon nature
    room kitchen bathroom bedroom restroom washroom livingroom classroom hall hallway corridor lobby office studio home
    apartment basement attic garage workshop warehouse factory library museum gallery gym hospital hotel school college
    university campus restaurant cafe cafeteria diner bakery store shop market supermarket mall airport terminal depot
    zoo farm ranch pasture enclosure habitat park garden yard backyard courtyard lawn playground patio plaza stadium
    arena court field pitch rink course resort camp street road roadway roadside highway freeway avenue lane alley
    sidewalk walkway crosswalk pavement path pathway trail track runway tarmac driveway traffic city town village suburb
    neighborhood neighbourhood district country countryside state county world region site zone skyline harbor harbour
    marina port beach shore shoreline coast seaside bay ocean sea lake river stream creek pond canal water waterway surf
    forest woods jungle desert plain plains savanna savannah prairie meadow grassland valley hill hillside mountainside
    slope terrain land ground floor grass snow sand dirt mud gravel foliage greenery vegetation wildlife outdoors
    game match sport tennis soccer golf hockey rugby cricket polo trick stunt action event party parade festival concert
    ceremony contest tournament practice lesson class trip tour journey flight vacation picnic breakfast lunch dinner
    supper work job task fun nap break bath effort chance process progress order control care attention use need
    life death love peace joy beauty health power energy speed motion force freedom truth faith hope luck success
    idea thought reason fact question answer problem result example story history news name word text title theme topic
    design pattern art decor fashion music sound noise voice language culture science technology business service
    company brand price cost sale deal offer value quality tip guide review report list plan project program system
    method step rule law policy support safety mess display show setup layout model version edition copy
    color colour expanse gaggle remnant dollop transit railroad island peak rodeo sanctuary suite message call self
    inch mile percent degree mode manner purpose benefit effect interest experience"""
)
"""Pictures themselves, quantities, positions, times, places, expanses such as water, events and ideas."""
PARTS = _words("top piece slice set bit chunk body")
"""They name an object only after another noun: "pizza slice", but "a slice of pizza" is about the pizza."""
OBJECT_COMPOUNDS = frozenset({"remote control", "back pack", "tv stand", "night stand", "hot dog", "hard drive"})

SPORTS = _words("baseball football basketball volleyball softball frisbee pool ball")
"""Objects, except straight after "play"."""

PEOPLE = _words(
    """person man woman child boy girl kid baby toddler infant teen teenager youth adult guy lady gentleman male female
    human individual player skier surfer snowboarder skateboarder skater rider biker cyclist batter catcher pitcher
    umpire athlete worker officer policeman soldier chef passenger pedestrian spectator tourist student friend mother
    father mom dad son daughter bride groom businessman driver customer people crowd family couple team someone"""
)
ANIMALS = _words("dog puppy cat kitten horse cow sheep goat bird bear zebra giraffe elephant animal")

_IRREGULAR_PLURALS = {
    "people": "person",
    "children": "child",
    "feet": "foot",
    "teeth": "tooth",
    "mice": "mouse",
    "geese": "goose",
    "oxen": "ox",
    "knives": "knife",
    "leaves": "leaf",
    "buses": "bus",
    "busses": "bus",
    "skis": "ski",
    "taxis": "taxi",
    "skies": "sky",
    "goes": "go",
}
_PLURAL_ENDINGS = [
    (re.compile(ending), replacement)
    for ending, replacement in [
        (r"(?<!speci)(?<!ra)men$", "man"),
        (r"(?<=[al]l)ves$|(?<=[eo][la])ves$|(?<=ar)ves$", "f"),
        (r"(?<=\w\w)(?<!cook)(?<!mov)(?<!brown)(?<!vegg)(?<!hood)(?<!ser)ies$", "y"),
        (r"(?<=ss|sh|ch)es$|(?<=x)es$|(?<=ato)es$", ""),
        (r"(?<=\w[^sui'])s$", ""),
    ]
]


def singular(word: str) -> str:
    """Of a lower-case noun. For a verb in -s it gives the plain form."""
    if word in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[word]
    for ending, replacement in _PLURAL_ENDINGS:
        if ending.search(word):
            return ending.sub(replacement, word)
    return word
