default: af_heart

# Those of hexgrad/Kokoro-82M.
published: [af_alloy, af_aoede, af_bella, af_heart, af_jessica, af_kore, af_nicole, af_nova, af_river,
  af_sarah, af_sky, am_adam, am_echo, am_eric, am_fenrir, am_liam, am_michael, am_onyx, am_puck, am_santa,
  bf_alice, bf_emma, bf_isabella, bf_lily, bm_daniel, bm_fable, bm_george, bm_lewis, ef_dora, em_alex,
  em_santa, ff_siwis, hf_alpha, hf_beta, hm_omega, hm_psi, if_sara, im_nicola, jf_alpha, jf_gongitsune,
  jf_nezumi, jf_tebukuro, jm_kumo, pf_dora, pm_alex, pm_santa, zf_xiaobei, zf_xiaoni, zf_xiaoxiao,
  zf_xiaoyi, zm_yunjian, zm_yunxi, zm_yunxia, zm_yunyang]

# The voice that stands in for each of OpenAI's.
aliases:
  alloy: af_alloy
  ash: am_eric
  ballad: bm_george
  cedar: am_michael
  coral: af_sarah
  echo: am_echo
  fable: bm_fable
  marin: af_heart
  nova: af_nova
  onyx: am_onyx
  sage: af_kore
  shimmer: af_bella
  verse: am_puck
