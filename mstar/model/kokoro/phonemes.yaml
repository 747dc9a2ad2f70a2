# The language of a published voice, by the first letter of its name.
by_initial:
  a: en-us
  b: en-gb
  e: es
  f: fr
  h: hi
  i: it
  p: pt-br

# eSpeak's symbols and Kokoro's. The longest match wins.
shared: &shared
  "a^ɪ": I
  "a^ʊ": W
  "e^ɪ": A
  "o^ʊ": O
  "ə^ʊ": Q
  "ɔ^ɪ": "Y"
  "d^ʒ": ʤ
  "t^ʃ": ʧ
  "^": ""
  "-": ""
english: &english
  <<: *shared
  # Syllabic consonants.
  "ə^l": ᵊl
  "l\u0329": ᵊl
  "m\u0329": ᵊm
  "n\u0329": ᵊn
  # The forms of t and r.
  "ʔ": t
  "ʔn\u0329": tn
  "ɾ": T
  "r": ɹ
  "ɚ": əɹ
  "ɚɹ": əɹ
  "ɹɹ": ɹ
  # Sounds that English has only in borrowed words.
  "e": A
  "o": ɔ
  "x": k
  "ç": k
  "ɬ": l
  "ʲ": ""
  "\u0303": ""
  # eSpeak reads "Henry VIII" as "Henry roman eight".
  "ɹˌo^ʊmən ": ""
  "ɹˌə^ʊmən ": ""
symbols:
  en-us: {<<: *english, "ɜːɹ": ɜɹ, "ɜː": ɜɹ, "ː": ""}
  en-gb: {<<: *english, "e^ə": ɛː, "i^ə": ɪə}
  other: {<<: *shared, "d^z": ʣ, "t^s": ʦ, "s^s": S}

# The words for operators between numbers. english.py has rules for those of English.
operators:
  es: {'*': por, ×: por, ÷: entre, <: menor que, '>': mayor que, '-': menos, −: menos}
  fr: {'*': fois, ×: fois, ÷: divisé par, <: inférieur à, '>': supérieur à, '-': moins, −: moins}
  hi: {'*': गुणा, ×: गुणा, ÷: भाग, <: लेस दैन, '>': ग्रेटर दैन, '-': माइनस, −: माइनस}
  it: {'*': per, ×: per, ÷: diviso, <: minore di, '>': maggiore di, '-': meno, −: meno}
  pt-br: {'*': vezes, ×: vezes, ÷: dividido por, <: menor que, '>': maior que, '-': menos, −: menos}
